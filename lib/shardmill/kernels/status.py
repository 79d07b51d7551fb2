"""Why a kernel that reads records stopped."""

(
    DONE,
    NEEDS_ROOM,
    BAD_LENGTH_CRC,
    BAD_PAYLOAD_CRC,
    TOO_LONG,
    MALFORMED,
    NOT_AN_EXAMPLE,
    KEY_NOT_UTF8,
    WRONG_KIND,
    SEVERAL_VALUES,
) = range(10)
