"""How to save the objects that pickle refuses, or that it would bring back changed.

Each module registers reducers by the name of a class, so no library is imported for it. A snapshot names the
functions that a reducer returns: they are part of the format, and must stay where they are.
"""

from . import arrays, databases, files, language, libraries, workers

__all__ = ["arrays", "databases", "files", "language", "libraries", "workers"]
