"""How many tokens the fused loss takes at once. It is here, with no torch, so that `plan` can read it too."""

# Enough for the matrix products to run at full speed, which on a GPU takes thousands.
CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}
