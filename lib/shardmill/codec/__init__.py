"""Arrow batches to framed, checksummed records, and back. No files and no engines."""

from shardmill.codec.codec import Codec

__all__ = ["Codec"]
