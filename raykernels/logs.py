"""Logging. The service writes a line for each decision that it takes, and for each error that it carries on after."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger("raykernels")


class _OneLine(logging.Formatter):
    """Keeps users' text from forging a line, and leaves out what a kernel printed as it died, which may be secret."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return super().formatMessage(record).partition("; its last words were")[0].replace("\n", "\\n")


def to_stderr() -> None:
    """Turn on the log of one of the service's processes. Ray keeps an actor's standard error in its log folder."""
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False


@contextlib.contextmanager
def ignoring(doing: str, *kinds: type[BaseException], level: int = logging.INFO) -> Iterator[None]:
    """Like `contextlib.suppress`, but the error is logged. `doing` completes the sentence "Could not ..."."""
    try:
        yield
    except kinds as error:
        log.log(level, "Could not %s: %r", doing, error)
