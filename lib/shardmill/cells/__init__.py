"""Text to typed values and back: inference, the spellings of numbers and dates, and JSON."""
