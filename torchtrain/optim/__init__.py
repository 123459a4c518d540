"""The learning rate's schedule, and the update."""
