"""The run directory: the record, and the files that show it."""
