"""Choose RDMA NICs and GIDs from a machine's real topology."""
