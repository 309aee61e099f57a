"""Hides SGLang from the router under fast launch.

The router tries to import SGLang's tracing, which costs it all of torch and 600 MB, and does
without if that fails.
"""

raise ImportError("splitrig hides SGLang from the router")
