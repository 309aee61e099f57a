"""The engines: how each is planned and described, and how its log is read."""
