"""This host: devices, leases of GPUs and ports, and a guardian that leaves no process behind."""

from splitrig.envhelpers._errors import InputError, UnfitError

__all__ = ["InputError", "UnfitError"]
