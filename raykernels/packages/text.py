"""Reads the text files in which users list packages, however an editor or a shell saved them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from ..errors import InvalidRequest
from ..units import format_size

MAX_SENT = 3 * 2**20
"""The most that `packages` may send to a node, with its lock file and local wheels. It must fit in one call."""


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_SENT + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_SENT:
        raise InvalidRequest(f"{file} is larger than {format_size(MAX_SENT)}, the limit for a list of packages.")
    # PowerShell's `pip freeze >` writes UTF-16. Bytes of other encodings can stand only in comments.
    return "".join(f"{line}\n" for line in data.decode(json.detect_encoding(data), "replace").splitlines())


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line of a requirements file, joined and without comments."""
    pending, first = "", 1
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        if line.endswith("\\"):
            pending += line[:-1]
            continue
        if joined := re.sub(r"\s", " ", pending + line).strip():
            yield first, joined
        pending, first = "", number + 1


def named_requirements(lines: Iterable[str]) -> Iterator[Requirement]:
    """Parse logical lines, leaving out those that name no package: options, paths and bare URLs."""
    for line in lines:
        try:
            yield Requirement(line.partition(" --")[0])
        except InvalidRequirement:
            continue
