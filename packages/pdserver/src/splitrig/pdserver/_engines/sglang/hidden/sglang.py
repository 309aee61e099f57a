"""Hides SGLang from the router that we pin, unless stock launch is asked for.

The router tries to import SGLang's tracing, which costs it all of torch and 600 MB, and does
without if that fails.
"""

raise ImportError("splitrig hides SGLang from the router")
