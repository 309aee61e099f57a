"""What noxfile.py, tasks.py and the workflows call."""
