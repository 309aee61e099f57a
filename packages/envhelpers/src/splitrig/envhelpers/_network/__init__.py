"""This host's address, and how hosts and ports are written."""
