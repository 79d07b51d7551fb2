import json, shutil
from dataclasses import replace
import shardmill


def write_splits(tables, path, **options):
    shards = []
    for name, table in tables.items():
        manifest = shardmill.write(table, path / name, **options)
        (path / name / "_manifest.json").unlink(); (path / name / "_SUCCESS").unlink()
        shards += [replace(shard, path=f"{name}/{shard.path}") for shard in manifest.shards]
    manifest = replace(manifest, shards=tuple(shards), splits=tuple(tables))
    (path / "_manifest.json").write_text(json.dumps(manifest.to_dict()))
    return manifest
