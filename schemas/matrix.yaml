# yaml-language-server: $schema=schema.schema.json
# A matrix stored as JSON text.
features:
  img_raw: {type: int64, shape: [30, 7], encoding: json, from: matrix, required: true}
  label: {type: int64, required: true}
