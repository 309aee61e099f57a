"""Which devices are visible, and what is in their memory."""
