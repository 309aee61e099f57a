"""Write flows: end-to-end tests that splitrig leases for, runs, records and judges."""

import lazy_loader

# The names are in __init__.pyi, and each loads on first use, so that every command starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
