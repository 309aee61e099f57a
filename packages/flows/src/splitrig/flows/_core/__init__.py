"""What a flow is, and how it is run and judged."""
