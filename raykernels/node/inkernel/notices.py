"""Notices from inside the user's process, which may also be a script that the kernel has started."""

import sys


def warn(text: str) -> None:
    print(f"[raykernels] {text}", file=sys.stderr)
