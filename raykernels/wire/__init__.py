"""The link's protocol. No I/O, no clock, no threads: bytes and times come in as arguments."""
