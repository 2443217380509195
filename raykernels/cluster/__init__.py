"""The actors, and everything else that imports Ray."""
