"""A dataset on disk: its shards, its manifest, and how they come to be there whole."""
