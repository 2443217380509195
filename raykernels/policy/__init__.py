"""The service's decisions. They use no I/O, clock or threads: facts and times come in as arguments."""
