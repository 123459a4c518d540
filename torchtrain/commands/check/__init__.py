"""`torchtrain check`: whether this machine, or this allocation, trains correctly and at an even speed."""
