"""Schema files, their mistakes, and their exports."""

import json

import jsonschema
import pyarrow as pa
import pytest
import yaml
from google.protobuf import text_format
from hypothesis import given
from tensorflow_metadata.proto.v0 import schema_pb2

import shardmill
import strategies
from oracles import ROOT
from shardmill import Schema, SchemaError
from shardmill.schema.yaml_file import Document

EXAMPLES = sorted((ROOT / "schemas").glob("*.yaml"))


@given(strategies.NAMES, strategies.NESTED_TYPES)
def test_any_type_survives_a_schema_file(name, type_):
    arrow = pa.schema({name: type_})
    assert Document(Schema.from_arrow(arrow).to_yaml().encode(), "s").validate(Schema).to_arrow() == arrow


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "features:\n  a: int64\n  b: flaot32",
            r"line 3: features.b.type: 'flaot32' is not a type. Did you mean 'float32'\?",
        ),
        ("features:\n  a:\n    type: int64\n    requird: true", r"line 4: .*Did you mean 'required'\?"),
        ("featurs:\n  a: int64", r"line 1: .*Did you mean 'features'\?"),
        ("features: {a: int64}\nextra_columns: inclde", r"line 2: .*Did you mean 'include'\?"),
        ("features:\n  a: int", r"line 2: .*Did you mean 'int64'\?"),
        ("features:\n  a: {type: decimal(10,2)}", "line 2: .*in quotes"),
        ("features:\n  a: {type: int8, fill: 300}", "line 2: features.a.fill: '300' is not a valid int8"),
        ("features:\n  a: {type: int8, shape: 3}", "line 2: features.a.shape: .*list"),
        ("features:\n  a: {type: int8, shape: [-1]}", "line 2: features.a.shape"),
        ("features:\n  a: {shape: [3]}", "line 2: features.a.type: this key is missing"),
        ("features:\n  a:", "line 2: features.a: this feature has no type"),
        ("features:\n  a: int64\n  a: string", "line 3: 'a' is given twice"),
        ("features:\n  a: {type: int64, format: '%d'}", "line 2: .*not a number's format.*'1.234,5'"),
        ("features:\n  a: {type: float64, format: '1,234,5'}", "line 2: .*not a number's format"),
        ("features:\n  a: {type: string, format: '%d'}", "line 2: .*format needs a date"),
        ("features:\n  a: {type: date, format: dd/MM/yyyy}", "line 2: .*strptime's codes"),
        ("features:\n  a: {type: date, format: '%Q'}", "line 2: .*strptime's codes"),
        ("features:\n  a:\n    type: date\n    format: %d/%m/%Y", "line 4: .*starts with % in quotes"),
        ("features:\n  a: int64\n\tb: int64", "line 3: .*Indent with spaces"),
        ("features:\n  a: int64\n  b:\u00a0int64\n  c: int64", "line 3: .*no-break space"),
        ("features:\n  a: {type: int64, shape: [null], sequence: true}", "line 2: .*record: sequence_example"),
        ("record: bytes\nfeatures: {a: int64}", "line 1: .*one binary or string"),
        ("features:\n  a: int64\n b: int64", "line 3: this is not valid YAML"),
        ("features:\n  a: nope\n  b: neither", "(?s)line 2: .*\n.*line 3: "),
        ("features: &a {b: *a}", "contains itself"),
        ("features:\n  a: {type: timestamp, format: '%Y%z'}", "line 2: .*lose the offset"),
        ("features:\n  a: {type: int8, shape: [99999999999]}", "line 2: features.a.shape.0: .*less than"),
        ("features:\n  a: fixed_binary(-1)", "line 2: .*negative size"),
        (b"features:\n  caf\xe9: int64", "line 2: this is not YAML text"),
        ("features: {a: int64}\n---\nx: 1", "line 2: .*expected a single document"),
        ("", "features: this key is missing"),
    ],
)
def test_a_mistake_names_its_line_and_the_nearest_word(saved, text, message):
    with pytest.raises(SchemaError, match=message) as raised:
        Schema.load(saved("schema.yaml", text))
    assert "schema.yaml" in str(raised.value)


def test_an_alias_bomb_is_refused(saved):
    levels = [f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]" for n in range(12)]
    with pytest.raises(SchemaError, match="aliases expand"):
        Schema.load(saved("schema.yaml", "\n".join(["l0: &l0 x", *levels])))


def test_yaml_does_not_reinterpret_words(saved):
    text = "\ufefffeatures:\r\n  no: &s {type: string, fill: 007, from: 2020}\r\n  on: {<<: *s, fill: no}\r\n"
    features = Schema.load(saved("schema.yaml", text)).features
    assert {name: (each.fill, each.source) for name, each in features.items()} == {
        "no": ("007", "2020"),
        "on": ("no", "2020"),
    }


def test_published_json_schemas_take_the_examples():
    of_schema, of_pipeline = (
        json.loads((ROOT / f"schemas/{name}.schema.json").read_text()) for name in ("schema", "pipeline")
    )
    for path in EXAMPLES:
        jsonschema.validate(yaml.safe_load(path.read_text()), of_schema)
    jsonschema.validate(yaml.safe_load((ROOT / "pipeline.yaml").read_text()), of_pipeline)
    for wrong, rules in (
        ({"features": {"a": {"typo": "int64"}}}, of_schema),
        ({"jobs": {"a": {"mode": "x"}}}, of_pipeline),
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, rules)


def test_the_tfmd_export(cli, saved):
    features = """features:
      id: {type: int64, required: true}
      age: {type: int32, default: -1}
      grid: {type: float32, shape: [null, null, 2]}
      bag: {type: float32, shape: [9], sparse: true}"""
    status, text, _ = cli("schema", "export", saved("schema.yaml", features), "--as", "tfmd")
    proto = text_format.Parse(text, schema_pb2.Schema())
    shaped = {feature.name: feature.presence.min_fraction for feature in proto.feature if feature.HasField("shape")}
    tensors = proto.tensor_representation_group[""].tensor_representation
    assert (status, shaped) == (0, {"id": 1})
    assert tensors["age"].dense_tensor.default_value.int_value == -1
    assert [(each.row_length, each.uniform_row_length) for each in tensors["grid"].ragged_tensor.partition] == [
        ("grid#lengths1", 0),
        ("", 2),
    ]
    assert tensors["bag"].sparse_tensor.index_column_names == ["bag/indices"]
    back = Schema.load(saved("schema.pbtxt", text)).features
    assert (back["id"].required, back["age"].default, back["age"].shape, back["grid"].shape) == (
        True,
        -1,
        None,
        (None,),
    )


@pytest.mark.parametrize(
    ("data", "schema"),
    [("tfx_taxi_csvexamplegen.gz", "tfx_taxi_schema.pbtxt"), ("tfx_sequence.gz", "tfx_sequence_schema.pbtxt")],
)
def test_a_tfmd_schema_reads_its_records(samples, data, schema):
    inferred = shardmill.read(samples / "public" / data).read_all()
    declared = shardmill.read(samples / "public" / data, schema=samples / "public" / schema).read_all()

    def flat(value):
        if isinstance(value, list):
            return [each for item in value for each in flat(item)]
        return [] if value is None else [value.encode() if isinstance(value, str) else value]

    assert set(declared.column_names) == set(inferred.column_names)
    for name in declared.column_names:
        assert list(map(flat, declared[name].to_pylist())) == list(map(flat, inferred[name].to_pylist()))


def test_the_spark_export_is_a_struct_type(cli, saved):
    from pyspark.sql.types import StructType

    features = """features:
      id: {type: uint32, required: true}
      at: timestamp(us, UTC)
      m: map<string, list<decimal(9, 2)>>
      s: "struct<a: dictionary<int8, string>>" """
    _, text, _ = cli("schema", "export", saved("schema.yaml", features), "--as", "spark")
    struct = StructType.fromJson(json.loads(text))
    assert (
        struct.simpleString() == "struct<id:bigint,at:timestamp,m:map<string,array<decimal(9,2)>>,s:struct<a:string>>"
    )
    assert not struct["id"].nullable
