"""One kernel's supervisor: its process, its cells and its clients. It imports no Ray."""
