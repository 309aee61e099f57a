"""The owner's side of the guardian: leases of GPUs, ports and processes."""
