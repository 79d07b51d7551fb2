import json
import runpy

from oracles import ROOT


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_a_model_trained_from_a_csv_beats_the_majority_class(tmp_path, capsys):
    main_of("csv_to_keras")(tmp_path)
    scores = json.loads(capsys.readouterr().out)
    assert scores["accuracy"] > scores["majority_class"] + 0.15


def test_token_windows_decode_to_the_text(tmp_path, saved, capsys):
    texts = [(ROOT / "docs/datasets.md").read_text("utf-8"), "", " Grüße, 世界 🎉\r\n\r\n<|endoftext|> is text here\t"]
    for index, text in enumerate(texts):
        saved(f"texts/{index}.txt", text)
    main_of("text_to_tokens")(tmp_path / "texts", tmp_path / "out")
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == texts
