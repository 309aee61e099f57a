"""One module a command.

All of them load for ``splitrig --help``, so each imports its machinery inside its function.
"""
