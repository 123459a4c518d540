"""`torchtrain plan`: a job's memory and traffic before it runs."""
