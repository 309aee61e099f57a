"""What can be done with a failure: find the commit that brought it, and write its bug report."""
