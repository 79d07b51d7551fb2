# yaml-language-server: $schema=schema.schema.json
# A whole table in one vector: the label, 17 statistics, a level, then the rest.
features:
  user_data:
    type: float32
    shape: [43]
    pack:
      - {column: retained, type: int64}
      - stat_1..stat_17
      - {column: level, type: int64}
      - day_1..day_24
