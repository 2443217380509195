"""Which files are kept alike in a folder and its mirror, and what to do about one that is not."""

from __future__ import annotations

import contextlib
import enum
import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    from ..wire.files import Stamp
    from .ledger import Agreed

OURS = ".raykernels"
"""How the names of drafts, probes and the trash begin. No rule brings them into a sync."""
OWN_RULES, GIT_RULES = ".raykernelsignore", ".gitignore"
_CLUTTER = ("__pycache__", "node_modules")
_SHARED_MEMORY = re.compile(r"\.\w+-shm$")
"""SQLite's index of a write-ahead log. It is rebuilt from the log, and means nothing on another machine."""
JOURNALS = ("-wal", "-journal", ".wal")
"""What SQLite and DuckDB add to a database's name for the files that are valid only together with it."""
MAX_NAMES, MAX_NAMED_FILES = 2000, 50_000
"""How many paths that cells have named are kept in the mirror, and how many files they may hold."""

# Why a path is left out. An ignored one has the name of the file that ignores it.
HIDDEN = "hidden"
ENVIRONMENT = "a Python environment"
SPECIAL = "a link or special file"
UNREADABLE = "not readable"
MISNAMED = "its name is not UTF-8"
CROWDED = "past the folder's limit"
NO_ROOM = "past the limit of what cells name"


class Limits(NamedTuple):
    files: int = 10_000
    total: int = 512 * 2**20
    file: int = 100 * 2**20
    named: int = 5 * 2**30
    """For all that cells have named, which counts towards none of the others."""


def above(path: str) -> Iterator[str]:
    """Yield the folders that hold `path`, outermost first, without the root."""
    return (path[:at] for at, mark in enumerate(path) if mark == "/")


def is_clutter(path: str) -> bool:
    """Return whether the path is a cache that programs make by themselves, and that nobody will miss."""
    name = path.rpartition("/")[2]
    return name.lower().startswith(OURS) or name == "__pycache__" or bool(_SHARED_MEMORY.search(name))


@dataclass(frozen=True)
class Scope:
    """What one kernel needs in the mirror even if git ignores it: its working directory, and what its cells named."""

    workdir: str = ""
    named: tuple[str, ...] = ()
    """The newest is first."""

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.named)

    def is_named(self, path: str) -> bool:
        """Return whether `path`, or a folder that holds it, was named."""
        return bool(self.named) and (path in self.names or not self.names.isdisjoint(above(path)))

    def leads_to_workdir(self, path: str) -> bool:
        return f"{self.workdir}/".startswith(f"{path}/")

    def unit(self, path: str) -> str:
        """Return the file or folder, at or above `path`, that `admit` takes or leaves as a whole."""
        return next((folder for folder in above(path) if not self.leads_to_workdir(folder)), path)

    def naming(self, paths: Iterable[str]) -> Scope:
        return Scope(self.workdir, tuple(dict.fromkeys([*paths, *self.named]))[:MAX_NAMES])


class Weight(NamedTuple):
    files: int
    size: int


def admit(
    loose: Mapping[str, Weight], folders: Mapping[str, Weight], known: Iterable[str], limits: Limits, share: float
) -> set[str]:
    """Return which to keep in sync of the files and folders that lie in the working directory or a folder above it.

    If not all fit: those kept so far, then, within a `share` of the limits, modules, other files and whole
    folders, each nearest and smallest first.
    The share keeps a notebook in a home folder from waiting for all that fits.
    """
    weights, known = {**loose, **folders}, set(known)
    if sum(w.files for w in weights.values()) <= limits.files and sum(w.size for w in weights.values()) <= limits.total:
        return set(weights)

    def rank(name: str) -> tuple[object, ...]:
        bulk = max(weights[name].files / limits.files, weights[name].size / limits.total)
        return name not in known, name in folders, -name.count("/"), not name.endswith(".py"), bulk, name

    admitted = set()
    files, size = limits.files, limits.total
    new_files, new_size = files * share, size * share
    for name in sorted(weights, key=rank):
        weight = weights[name]
        if weight.files > files or weight.size > size:
            continue
        if name not in known:
            if weight.files > new_files or weight.size > new_size:
                continue
            new_files, new_size = new_files - weight.files, new_size - weight.size
        files, size = files - weight.files, size - weight.size
        admitted.add(name)
    return admitted


class Rules:
    """The ignore files of a folder. `texts` has their content by path."""

    def __init__(self, texts: Mapping[str, str] | None = None, scope: Scope | None = None) -> None:
        self.texts = dict(texts or {})
        self.scope = scope or Scope()

    def reason(self, path: str, is_folder: bool, named: bool = False) -> str | None:
        """Return why `path` is left out, given that the folder it is in is not. Git has no say in what is `named`."""
        workdir = self.scope.workdir
        if is_folder and self.scope.leads_to_workdir(path):
            return None
        if workdir.startswith(path.rpartition("/")[0] + "/"):
            # The folders above are entered for the working directory's sake, even if they are hidden or ignored.
            for folder in above(path):
                if reason := self._own_reason(folder, True, named):
                    return reason
        return self._own_reason(path, is_folder, named)

    def _own_reason(self, path: str, is_folder: bool, named: bool) -> str | None:
        name = path.rpartition("/")[2]
        if is_clutter(path) and name not in _CLUTTER:
            return HIDDEN
        hidden = name.startswith(".") or name in _CLUTTER
        if pattern := self._match(OWN_RULES, path, is_folder):
            if not pattern.startswith("!"):
                return HIDDEN if hidden else OWN_RULES
            # `!data/` asks for the data, not for data/.env.
            last = pattern[1:].strip().rstrip("/").rpartition("/")[2]
            if not hidden or (last[:1] == name[0] and fnmatch.fnmatchcase(name, last)):
                return None
        if hidden:
            return HIDDEN
        pattern = None if named else self._match(GIT_RULES, path, is_folder)
        return GIT_RULES if pattern and not pattern.startswith("!") else None

    def allows(self, path: str, is_folder: bool) -> bool:
        named = self.scope.is_named(path)
        if any(self.reason(folder, True, named) for folder in above(path)):
            return False
        return not self.reason(path, is_folder, named)

    def _match(self, rules: str, path: str, is_folder: bool) -> str | None:
        """The pattern that decides, from the nearest file called `rules` that has one."""
        cut = len(path) if self.texts else 0
        workdir = f"{self.scope.workdir}/"
        spared = workdir if rules == GIT_RULES and path.startswith(workdir) else ""
        while cut > 0:
            cut = path.rfind("/", 0, cut - 1) + 1
            if text := self.texts.get(path[:cut] + rules):
                spec, lines, sieve = _compile(text, spared[cut:])
                rest = path[cut:] + "/" * is_folder
                if sieve.search(rest) and (index := spec.check_file(rest, separators=()).index) is not None:
                    return lines[index]
        return None


@functools.lru_cache(maxsize=512)
def _compile(text: str, spared: str) -> tuple[GitIgnoreSpec, list[str], re.Pattern[str]]:
    """Compile an ignore file, without the lines that ignore the folder `spared` as a whole."""
    from pathspec import GitIgnoreSpec

    lines, expressions = [], []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, re.error):  # git too skips a line that it cannot read
            for pattern in GitIgnoreSpec.from_lines([line]).patterns:
                if pattern.regex is not None and not (spared and pattern.include and pattern.regex.search(spared)):
                    lines.append(line)
                    expressions.append(re.sub(r"\(\?P<\w+>", "(?:", pattern.regex.pattern))
    # Most paths match no pattern, and one expression finds that out several times sooner.
    return GitIgnoreSpec.from_lines(lines), lines, re.compile("|".join(expressions) or "(?!)")


class Step(enum.Enum):
    NOTHING = enum.auto()
    HOLD = enum.auto()
    """It differs, and is too large or too odd to be copied."""
    COMPARE = enum.auto()
    """Ask again, with digests."""
    AGREE = enum.auto()
    FORGET = enum.auto()
    SEND = enum.auto()
    FETCH = enum.auto()
    REMOVE_THERE = enum.auto()
    TRASH_HERE = enum.auto()
    KEEP_BOTH = enum.auto()
    """The user's version keeps the name, and the kernel's gets another."""
    KEEP_BOTH_KERNEL_FIRST = enum.auto()
    """The kernel's version keeps the name, and the user's gets another."""
    WAIT = enum.auto()
    """It is open for writing on the side that would change."""


OUTWARD = frozenset({Step.SEND, Step.REMOVE_THERE})
INWARD = frozenset({Step.FETCH, Step.TRASH_HERE})


def decide(
    agreed: Agreed | None,
    here: Stamp | None,
    there: Stamp | None,
    max_size: int,
    *,
    witnessed: bool = True,
    output: bool = False,
    digests: tuple[bytes, bytes] | None = None,
) -> Step:
    """The next step for one path. `here` is the user's folder and `there` the mirror.

    What happened to a mirror while nobody watched is not `witnessed`: it may be the work of a cleaner or a crash.
    An `output` is a file that this kernel made.
    """
    if here is None and there is None:
        return Step.FORGET
    mine = here != (agreed.here if agreed else None)
    theirs = there != (agreed.there if agreed else None)
    if not mine and not theirs:
        return Step.NOTHING
    if there and (there.kind == "other" or there.size > max_size):
        # What came back of an output before it outgrew the limit must not pass for the whole.
        return Step.TRASH_HERE if output and here and not mine and there.kind == "file" else Step.HOLD
    if here and (here.kind == "other" or here.size > max_size):
        # The kernel must not go on reading a version that has been replaced.
        return Step.REMOVE_THERE if there and not theirs else Step.HOLD
    if here is None or there is None:
        if here is None:
            return Step.FETCH if theirs else Step.REMOVE_THERE
        return Step.SEND if mine or not witnessed else Step.TRASH_HERE
    if here.kind != there.kind:
        return Step.KEEP_BOTH if mine and theirs else Step.REMOVE_THERE if mine else Step.TRASH_HERE
    if here.kind == "folder":
        return Step.AGREE

    damaged = agreed is not None and theirs and not witnessed and there.modified <= agreed.there.modified
    if digests is None:
        if (mine and theirs) or damaged or here.size == there.size:
            return Step.COMPARE
    else:
        if agreed:
            mine = digests[0] != agreed.digest or bool((here.mode ^ agreed.here.mode) & 0o100)
            theirs = digests[1] != agreed.digest or bool((there.mode ^ agreed.there.mode) & 0o100)
        if digests[0] == digests[1] and mine == theirs:
            return Step.AGREE
    if theirs and (mine or damaged):
        return Step.KEEP_BOTH
    return Step.SEND if mine else Step.FETCH


def mind_writers(
    steps: set[Step], *, open_here: bool, open_there: bool, kernel_first: bool, insist: bool, database: bool
) -> Step | None:
    """Return the step that overrides the `steps` of one file, or of a database and its journals. None lets them stand.

    A file is never replaced or removed under its writer. In a conflict the side with the writer keeps the name, and
    with no writer the user's does, unless it is `kernel_first`. To `insist` is to keep both versions rather than wait.
    """
    outward, inward = bool(steps & OUTWARD), bool(steps & INWARD)
    conflict = Step.KEEP_BOTH in steps or (outward and inward)
    if not conflict:
        if not ((outward and open_there) or (inward and open_here)):
            return None
        if not insist:
            return Step.WAIT
    if open_here and open_there:
        # A writer follows its file through a rename, but a database finds its journals by name.
        return Step.KEEP_BOTH if insist and not database else Step.WAIT
    return Step.KEEP_BOTH_KERNEL_FIRST if open_there or (kernel_first and not open_here) else Step.KEEP_BOTH


def database_of(path: str) -> str:
    """Return the database whose journal `path` is, or else `path` itself."""
    suffix = next((suffix for suffix in JOURNALS if path.rpartition("/")[2][1:].endswith(suffix)), "")
    return path.removesuffix(suffix)


def beside(path: str, mark: str, side: str = "kernel") -> str:
    """Return the name for one side's version of a file that both sides changed: `data.kernel-MARK.csv`."""
    folder, slash, name = path.rpartition("/")
    stem, dot, suffix = name.rpartition(".")
    if not stem or len(suffix) > 10:
        stem, dot, suffix = name, "", ""
    return f"{folder}{slash}{stem.encode()[:180].decode(errors='ignore')}.{side}-{mark}{dot}{suffix}"
