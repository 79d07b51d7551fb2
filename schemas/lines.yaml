# yaml-language-server: $schema=schema.schema.json
# A record for each line of a comma-separated text file.
features:
  idx: {type: int64, derive: row_number}
  fields_num: {type: int64, derive: field_count}
  data: {type: string, required: true}
