"""The inside of ``splitrig.pdserver.compat``."""
