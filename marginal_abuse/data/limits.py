"""The most that one data set may hold. Each limit is far above real use."""

FILE_BYTES = 8 * 2**30  # after decompression
JSON_BYTES = 2 * 2**30  # parsed JSON takes several times its size in memory
EXPANSION = 250  # of a compressed file, once it has passed `EXPANSION_FREE_BYTES`
EXPANSION_FREE_BYTES = 64 * 2**20
CELL_BYTES = 2**20
COLUMNS = 20_000
SHEET_CELLS = 100_000_000
NESTING = 32
RATERS = 1_000_000
CLASSES = 200
SIMULATED_VOTES = 100_000_000
