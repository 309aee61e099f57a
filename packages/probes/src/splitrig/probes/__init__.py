"""A CUDA host-memory hand-off, and a probe that shows each refusal releases it."""
