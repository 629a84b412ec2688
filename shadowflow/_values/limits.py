"""Size limits on a value that is snapshotted, copied or recorded, and their error messages."""

MAX_DEPTH = 200
MAX_VALUES = 1_000_000
MAX_OBJECTS = 100_000  # per result; reading one object costs as much as dozens of plain values
MAX_TEXT_BYTES = 256 * 2**20
MAX_DECOMPRESSED_BYTES = 64 * 2**20

TOO_DEEP = f"past the limit of {MAX_DEPTH} levels"
TOO_MANY_VALUES = f"past the limit of {MAX_VALUES:,} values"
TOO_MANY_OBJECTS = f"past the limit of {MAX_OBJECTS:,} objects"
TOO_MUCH_TEXT = f"past the limit of {MAX_TEXT_BYTES >> 20} MiB of text"
TABLES_TOO_LARGE = f"past the limit of {MAX_TEXT_BYTES >> 20} MiB of tables"
