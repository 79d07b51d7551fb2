# yaml-language-server: $schema=schema.schema.json
# SequenceExamples, with ragged and fixed steps.
record: sequence_example
features:
  session: {type: int64, required: true}
  basket: {type: int64, shape: [null, null], sequence: true}
  position: {type: float32, shape: [null, 2], sequence: true}
