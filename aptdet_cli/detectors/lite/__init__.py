"""The default detector. Start at `model.py`."""
