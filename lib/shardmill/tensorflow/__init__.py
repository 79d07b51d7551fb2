"""Shardmill in a TensorFlow trainer."""

from shardmill.tensorflow.parsing import parse_spec

__all__ = ["parse_spec"]
