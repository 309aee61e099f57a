"""What runs in the guardian, its keepers and its templates.

These modules import only the standard library and each other, and run on Python 3.10, because
``boot.py`` also loads them into interpreters that do not have splitrig.
"""
