"""The pytest plugin that gives tests GPUs."""
