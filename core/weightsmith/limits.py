"""The limits on untrusted input files. Each is several times what any published model needs."""

RECIPE_BYTES = 2**20  # also with its aliases written out
CONFIG_BYTES = 2**24
JSON_BYTES = 2**27  # an index, or a tokenizer's settings
HEADER_BYTES = 100_000_000  # of one safetensors file; the format's own limit
NESTING = 32  # of any JSON file but calibration data

LAYERS = 1024
HEADS = 4096
EXPERTS = 4096  # in one layer
EXPERTS_IN_ALL = 2**17
WIDTH = 2**20  # the hidden size, the attention's, and the MLP's
VOCABULARY = 2**24
NUMBER = 2**40  # any other setting that a family reads
