"""One module a flow, named after it, with a ``FLOW``. Modules named ``_*`` are their parts."""
