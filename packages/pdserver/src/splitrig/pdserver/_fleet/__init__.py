"""A fleet, apart from which engine it runs and where."""
