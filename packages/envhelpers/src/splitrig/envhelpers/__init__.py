"""This host: devices, leases of GPUs and ports, and a guardian that leaves no process behind."""

import lazy_loader

# The names are in __init__.pyi, and each loads on first use: every pytest run imports this package.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
