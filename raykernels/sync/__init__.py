"""The mirror of a user's folder on a kernel's node, at both ends of the link, and `raykernels cp`."""
