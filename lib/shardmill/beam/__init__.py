"""Shardmill on Beam."""
