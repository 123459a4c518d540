"""Files to records. Start at reader.py; records.py says what a record is, and each format has a file."""
