"""Where a plan runs, and what may be done to it there."""
