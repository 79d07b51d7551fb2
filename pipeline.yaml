# yaml-language-server: $schema=schemas/pipeline.schema.json
# Run with: shardmill run pipeline.yaml
defaults:
  mode: overwrite

jobs:
  listings: {input: schemas/samples/listings.csv, output: out/listings, schema: schemas/listings.yaml}
  # The manifest holds the schema, so the way back needs none.
  listings-back: {input: out/listings, output: out/listings.parquet}

  lines: {input: schemas/samples/lines.txt, output: out/lines, schema: schemas/lines.yaml}
  lines-back: {input: out/lines, output: out/lines.txt}

  retention: {input: schemas/samples/retention.csv, output: out/retention, schema: schemas/retention.yaml}
  retention-back: {input: out/retention, output: out/retention.csv}

  named: {input: schemas/samples/named.csv, output: out/named, schema: schemas/named.yaml}
  named-back: {input: out/named, output: out/named.csv}

  matrix: {input: schemas/samples/matrix.jsonl, output: out/matrix, schema: schemas/matrix.yaml}
  matrix-back: {input: out/matrix, output: out/matrix.jsonl}

  sessions:
    input: schemas/samples/sessions.jsonl
    output: out/sessions
    schema: schemas/sessions.yaml
    compression: gzip
  sessions-back: {input: out/sessions, output: out/sessions.jsonl}
