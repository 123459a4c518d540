"""`torchtrain plan`: a job's memory and traffic before it runs. Only `measure` and `simulate` import torch."""
