"""One module a command, each with ``register(app)``.

All of them load for ``splitrig --help``, so each imports its machinery inside its function.
"""
