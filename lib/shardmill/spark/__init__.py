"""Shardmill on Spark."""
