"""The rules of the layout that import-linter cannot state, and the files that are generated."""

import ast
import re
import runpy
from collections import Counter

import pytest

from oracles import ROOT
from shardmill.formats import FORMATS
from shardmill.formats.base import Writer

PACKAGE = ROOT / "lib/shardmill"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def outside(*packages):
    return {name: text for name, text in SOURCES.items() if name.partition("/")[0] not in packages}


def format_tests(text):
    """The lines that compare something with a format's name, or that test for a reader's or a writer's class."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Compare | ast.MatchValue):
            # The language of --where has a kind of value that is also called text.
            words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            if words & FORMATS.keys() and "kind" not in ast.unparse(node):
                yield node.lineno
        elif isinstance(node, ast.Call) and re.match(r"isinstance\(.*(Reader|Writer)\b", ast.unparse(node)):
            yield node.lineno


def test_no_format_is_singled_out_outside_its_package():
    assert list(format_tests('a == "csv"\nb in ("parquet", "x")\nisinstance(c, CsvReader)\nd == "other"')) == [1, 2, 3]
    assert [(name, line) for name, text in outside("formats").items() for line in format_tests(text)] == []


def test_no_address_leaves_the_packages_that_call_kernels():
    others = outside("kernels", "arrays", "cells", "codec")
    assert [name for name, text in others.items() if re.search(r"\.(data_)?address\b", text)] == []


def test_no_two_classes_share_a_name():
    names = Counter(name for text in SOURCES.values() for name in re.findall(r"^class ([A-Z]\w+)", text, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("name", FORMATS)
def test_the_table_of_formats_names_what_exists(name):
    format = FORMATS[name]
    assert callable(format.load(format.reader))
    if format.writer:
        writer = format.load(format.writer)
        own = [name for name in ("blocks", "named", "open") if getattr(writer, name) is not getattr(Writer, name)]
        assert own == ["blocks" if format.has_blocks else "named" if format.takes_any_file else "open"]


@pytest.mark.slow
def test_the_generated_files_are_current():
    for path, content in runpy.run_path(str(ROOT / "scripts/generate.py"))["generated"]():
        assert (ROOT / path).read_text() == content, "Run: .venv/bin/python scripts/generate.py"
