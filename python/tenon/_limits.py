"""The sizes that the core fixes, for code that must know them before it calls. src/ops enforces them."""

MAX_HEAD_SIZE = 512
MAX_LATENT, MAX_ROPE = 512, 64  # The two parts of a row of MLA's cache
MAX_DELTA_SIZE = 128  # Of the delta rule's keys and values
CHECKPOINT_ALIGNMENT = 32  # Its checkpoints lie at multiples of so many tokens.
INDEX_SIZE, MAX_INDEX_HEADS = 128, 64  # Of sparse MLA's indexer
MAX_CHOSEN_KEYS = 16384
MAX_LOGIT_BYTES = 512 << 20  # The scratch of `select_keys`
MAX_RESIDUAL_SIZE = 8192  # Of `attention_residual`'s rows
MAX_EXPERTS, MAX_TOP_K = 2048, 64

BLOCK = 128  # The side of a block of fp8 weights that share a scale
MXFP4_GROUP = 32  # The run of a row that shares an e8m0 scale
NVFP4_GROUP = 16  # And an e4m3 one
WEIGHT_GROUPS = 32, 64, 128, 256, 512, 1024  # The runs of other packed weights that may share a scale
