"""Plan, start, break and grow SGLang prefill/decode fleets."""

import lazy_loader

# The names are in __init__.pyi, and each loads on first use: every SGLang and pytest in this
# environment imports this package for its plugins, and so does each simulated server.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
