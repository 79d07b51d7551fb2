"""Shardmill in a TensorFlow trainer."""

from shardmill.tensorflow.loading import load
from shardmill.tensorflow.parsing import parse_spec

__all__ = ["load", "parse_spec"]
