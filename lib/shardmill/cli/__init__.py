"""The `shardmill` command."""

from shardmill.cli.entry import launch, main

__all__ = ["launch", "main"]
