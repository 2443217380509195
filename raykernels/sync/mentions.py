"""The paths that a cell's text names.

The text is searched, not parsed, so that magics, shell commands, SQL in a string and other languages all count.
Comments, variables and the keys of a table do not: `data = df["data"]` says nothing about a folder called data.
"""

from __future__ import annotations

import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from .left_out import LeftOut, words
from .rules import MAX_NAMES, above

_MAX_MENTIONS = 2000
_MAX_LENGTH = 1000
_MAX_CODE = 100_000
"""How many characters of a cell are searched. Matching a string takes nearly 200 bytes of memory for each."""
_MANY_MATCHES = 200
"""A pattern with more matches than this stands for the folder that holds them."""
_TOKEN = re.compile(
    r"""^[ \t]*(?:\w+[ \t]*=[ \t]*)?(?:!(?!=)|%(?:cat|cd|cp|load|ls|pip|pushd|run|sx|system)\b)(?P<command>.*)
      | \#.*
      | (?P<prefix>\b[rRbBfFuU]{1,2})?(?P<quote>'''|\"\"\"|'|")
        (?P<text>(?:\\[\s\S]|[^\\])*?)(?:(?P=quote)|\\?\Z)""",
    re.VERBOSE | re.MULTILINE,
)
_SHELL_CELL = re.compile(r"\s*%%(?:bash|sh|script|sx|system)\b")
_JOINS = re.compile(r"\s*\)?\s*[,/]\s*")
_FIELD = re.compile(r"\$?\{[^{}]*\}|\$\w+|%\d*[sd]")
_SCHEME = re.compile(r"^(?:sqlite:///|duckdb:///|file:|local://)")


def mentions(code: str) -> Iterator[list[str]]:
    """Yield each thing that may be a path, as a list of readings of it. The likeliest reading comes first."""
    code = code[:_MAX_CODE]
    if _SHELL_CELL.match(code):
        yield from ([word] for word in words(code))
        return
    chain: list[str] = []
    end = 0
    for token in _TOKEN.finditer(code):
        text = token["text"]
        if chain and (text is None or not _JOINS.fullmatch(code, end, token.start())):
            yield from _readings(chain)
            chain = []
        end = token.end()
        if token["command"]:
            yield from ([word] for word in words(token["command"]))
        elif text and not _is_key(code, token):
            chain.append(text)
            yield from ([word] for word in words(text) if word != text and ("/" in word or "." in word.strip(".")))
    yield from _readings(chain)


def _is_key(code: str, token: re.Match[str]) -> bool:
    subscript = re.fullmatch(r"[\w\])]\[", code[max(token.start() - 2, 0) : token.start()])
    is_key = subscript or code.startswith(":", token.end())
    return bool(is_key) and token["text"].isidentifier()


def _readings(chain: list[str]) -> Iterator[list[str]]:
    """Strings in a row may be the parts of one path, as in `Path("data") / "raw.csv"`, or each a path of its own."""
    for start in range(len(chain)):
        stops = range(min(len(chain), start + 6), start, -1)
        yield ["/".join(chain[start:stop]) for stop in stops]


def named_paths(code: str, root: Path, workdir: str, left: LeftOut) -> list[str]:
    """Return the paths from `root` that `code` names, and at or under which something is left out until it is named.

    A path is read from `workdir`, and then from the folders above it, since notebooks often change to the root.
    """

    def is_wanting(path: str) -> bool:
        return left.on_request(path) or left.holds_some_on_request(path)

    bases = ["", *above(workdir and f"{workdir}/")][::-1]
    named: dict[str, None] = {}
    for readings in itertools.islice(mentions(code), _MAX_MENTIONS):
        places = [place for reading in readings for base in bases if (place := _place(base, reading))]
        if any("*" in place or is_wanting(place) for place in places):
            found = next(filter(None, (_matches(root, place, left) for place in places)), [])
            named.update(dict.fromkeys(filter(is_wanting, found)))
    return [path for path in named if path not in bases][:MAX_NAMES]


def _place(base: str, reading: str) -> str | None:
    """Return the path from the root, with `*` for what the cell computes. None if it is no path within the root."""
    text = _SCHEME.sub("", reading)
    if len(text) > _MAX_LENGTH or text.startswith("/") or not text.isprintable():
        return None
    literal = _FIELD.sub("*", text)
    if literal != text and not re.search(r"\w[^*]*/", literal.partition("*")[0]):
        return None  # f"{name}.csv" names nothing
    if "*" in literal and not re.search(r"\w/|\.\w+$", literal):
        return None  # it is a regular expression, or arithmetic
    path = posixpath.normpath(posixpath.join(base, literal.partition("**")[0]))
    return None if path in (".", "..") or path.startswith("../") else path


def _matches(root: Path, place: str, left: LeftOut) -> list[str]:
    if "*" in place:
        found = list(itertools.islice(glob.iglob(place, root_dir=root), MAX_NAMES))
        folder = place.partition("*")[0].rpartition("/")[0]
        return [folder] if folder and len(found) > _MANY_MATCHES else [Path(path).as_posix() for path in found]
    # A new file in a folder that is left out counts too, or the cell could not write it.
    folder, name = posixpath.split(place)
    is_new = "." in name and left.on_request(folder) and os.path.isdir(root / folder)
    return [place] if is_new or os.path.exists(root / place) else []
