from torchtrain.training.step import StepResult, read_back  # noqa: F401
