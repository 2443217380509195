"""Names that a Linux node allows, and a user's Windows or macOS does not."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterable

_FORBIDDEN = re.compile(
    r'[\x00-\x1f<>:"\\|?*]|[. ]$|^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\.|$)', re.I
)


class UnusableName(OSError):
    """This machine cannot have a file of that name."""


def check_for_windows(names: Iterable[str]) -> None:
    """Windows refuses some of these. It takes the others for a device, a hidden stream or a shorter name."""
    for name in names:
        if _FORBIDDEN.search(name):
            raise UnusableName(errno.EINVAL, f"Windows does not allow the name {name!r}, so rename it in the kernel")


def check_spelling(path: str, folder: int | None) -> None:
    """Raise if the disk ignores case, and has an entry whose name differs from the one in `path` by that alone."""
    if sys.platform in ("win32", "darwin"):
        name, found = os.path.basename(path), _spelling_on_disk(path, folder)
        if found != name and found.casefold() == name.casefold():
            problem = f"this disk cannot tell {name!r} from {found!r}, so rename one of them in the kernel"
            raise UnusableName(errno.EEXIST, problem)


def _spelling_on_disk(path: str, folder: int | None) -> str:
    """Return the name of the entry that `path` leads to, without listing its folder. It is empty if there is none."""
    if sys.platform == "win32":
        import ctypes
        from ctypes import wintypes

        entry = wintypes.WIN32_FIND_DATAW()
        search = ctypes.windll.kernel32.FindFirstFileW(path, ctypes.byref(entry))
        if search != -1:
            ctypes.windll.kernel32.FindClose(wintypes.HANDLE(search))
        return entry.cFileName
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_EVTONLY | os.O_SYMLINK | os.O_NONBLOCK, dir_fd=folder)
            try:
                return os.path.basename(
                    os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
                )
            finally:
                os.close(descriptor)
    return ""
