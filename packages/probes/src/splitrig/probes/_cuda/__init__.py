"""The CUDA driver, shared regions, and what a process holds of them."""
