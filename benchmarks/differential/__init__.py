"""The parts of `waking.py`."""
