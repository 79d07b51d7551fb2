# yaml-language-server: $schema=schema.schema.json
# Scalars for a trainer that parses each with the shape [1].
features:
  sex: {type: int64, shape: [1], required: true}
  age: {type: int64, shape: [1], required: true}
  label: {type: float32, shape: [1], required: true}
