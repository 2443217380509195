"""Notices for a user who has no notebook to show them in."""

from __future__ import annotations

import contextlib
import sys


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"[raykernels] {text}", file=sys.stderr)
