"""`make gpu-check`. Start at `__main__.py`."""
