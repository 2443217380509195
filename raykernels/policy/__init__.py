"""Decisions. No I/O, no clock, no threads: facts and times come in as arguments."""
