"""The codes with which a kernel that reads records says why it stopped."""

DONE, NEEDS_ROOM = range(2)
BAD_LENGTH_CRC, BAD_PAYLOAD_CRC, TOO_LONG = range(2, 5)  # the frame is damaged
MALFORMED, NOT_AN_EXAMPLE, KEY_NOT_UTF8 = range(5, 8)  # the payload is not an Example
WRONG_KIND, SEVERAL_VALUES = range(8, 10)  # the Example does not fit the schema
