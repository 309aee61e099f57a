"""Rounds between a CUDA stream and a TCP worker."""
