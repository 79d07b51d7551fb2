"""A dataset on disk: its shards, its manifest, and how they come to be there whole."""

from typing import Literal

Mode = Literal["error", "overwrite", "overwrite-partitions", "append", "ignore"]
