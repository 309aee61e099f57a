"""Installs the CPU adapter. Python runs this as it starts, if this folder is on PYTHONPATH."""

import importlib

importlib.import_module("splitrig_cpu_adapter").install()
importlib.import_module("splitrig_forks").hand_over()
