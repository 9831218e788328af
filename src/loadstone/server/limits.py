"""What one request, and all together, may ask of the server. docs/operations.md states these."""

MAX_BODY_BYTES = 8 << 20
MAX_JSON_DEPTH = 64
MAX_JSON_BRACKETS = 250_000
"""The parser holds up every thread, for a time that grows with the number of lists and objects."""
MAX_SEQUENCES_PER_REQUEST = 256
MAX_PROMPT_SCORES = 3_000_000
MAX_LISTED_CHARS = 2_000_000
MAX_CONCURRENT_BODY_BYTES = 256 << 10
MAX_STALL_SECONDS = 30.0
"""For a client that stops sending its request, or reading its reply."""
KEEP_ALIVE_SECONDS = 5.0
