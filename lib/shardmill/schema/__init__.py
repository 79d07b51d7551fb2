"""The schema model, its files, and the features that it lays out."""

from typing import Literal

RecordType = Literal["example", "sequence_example", "bytes"]
