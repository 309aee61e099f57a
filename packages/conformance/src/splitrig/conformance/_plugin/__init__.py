"""The plugin that ``pd_conformance`` loads into the engines. Its entry point is in ``census``.

These files run in the engines' interpreter, which may lack splitrig, so they import only ``hooks``
and each other. They do nothing unless ``census.VARIABLE`` is set.
"""
