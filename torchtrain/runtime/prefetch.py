from torchtrain.training.batch import Batch, prefetch, to_device  # noqa: F401
