"""The inside of ``splitrig.flows.checks``."""
