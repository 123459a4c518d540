"""From a config to a trained model: start-up, the loop, one step, validation."""
