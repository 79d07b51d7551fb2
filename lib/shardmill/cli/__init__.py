"""The `shardmill` command."""

from shardmill.cli.commands import launch, main

__all__ = ["launch", "main"]
