"""The two errors that the ``splitrig`` command turns into exit statuses."""


class InputError(ValueError):
    """The call or its input is wrong (exit status 2)."""


class UnfitError(RuntimeError):
    """This host cannot do what was asked (exit status 3)."""
