"""Saving a kernel: what goes into its snapshot, what would be lost, and what is in doubt."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...errors import RayKernelsError
from ..inkernel import running
from ..inkernel.transfer import explain
from . import archive, lost, settings
from .archive import Index, Kind
from .changes import Change, Comparison, set_attribute
from .chunked import Writer
from .graph import Reader
from .lost import Holdings, Lost
from .origins import Origins
from .pickler import Pickler, TooLarge
from .reducers import arrays, databases
from .reducers.base import Refused, attributes_of, context
from .trial import Trial

_OWN = re.compile(r"__(name|doc|package|loader|spec|builtins?|warningregistry)__")
_IPYTHONS = re.compile(r"_{1,3}|_i?\d+|_[iod]h|In|Out|exit|quit|open|get_ipython")
_ASSIGNED = re.compile(r"\.(\w+) *=(?!=)")
_UNCOUNTED = 2**19  # of history, lists of modules and local sources, so that a small limit is one on variables
_DEEPEST = 12_000  # calls of the pickler, which fit in the usual stack of 8 MiB


class Saving:
    """One attempt to save a kernel. It fills `skipped` and `doubts`, and leaves the kernel as it was."""

    def __init__(
        self, shell: Any, around: dict[str, Any], max_size: int | None, force: bool, cache: Path | None = None
    ) -> None:
        self._shell = shell
        self._cache = cache
        self._on_entry: Callable[[str], object] = str
        self._around = around
        self._max_size = max_size
        self._force = force
        self._reserved = max(len(pickle.dumps(around)) - _UNCOUNTED, 0)
        self._origins = Origins(shell)
        self._entries: dict[str, Any] = {}
        self._kinds: dict[str, Kind] = {}
        self.skipped = {
            work.name: work.description + self._origins.of_work(work.name.split()[0], work.words)
            for work in running.unfinished()
        }
        self.doubts: dict[str, str] = {}

    def saved(self) -> list[str]:
        return sorted(name for name, kind in self._kinds.items() if kind == "variable" and name not in self.skipped)

    def write(self, path: str, chunks: Writer | None = None) -> int | str | None:
        """Write the snapshot to the file `path`, or else as `chunks`, and check that it loads.

        Returns the file's size or the name of the chunks' index, or None if something would be lost and that is not
        forced.
        """
        trial = self._start_trial()
        try:
            trial.start()  # With a cached description, it imports while the kernel is being compared.
            comparison = self._look(trial)
            while True:
                with _draft(path) as (file, draft):
                    self._dump(file, comparison, chunks)
                    failures, is_fatal = trial.load(draft)
                    self._note_load_failures(failures, is_fatal)
                    if not is_fatal:
                        if self.skipped and not self._force:
                            return None
                        if chunks:
                            return chunks.finish(file)
                        os.fsync(file.fileno())
                        os.replace(draft, path)
                        return file.tell()
                trial.close()
                trial = self._start_trial()
        finally:
            trial.close()

    def write_unchecked(self, chunks: Writer, left_out: dict[str, str], on_entry: Callable[[str], None]) -> str:
        """Write all that can be saved but `left_out`, as a fork of the kernel does. Returns the name of the index.

        `on_entry` is told the name of each entry before it is pickled, and an empty name after it.
        """
        with contextlib.closing(self._start_trial()) as trial:
            comparison = self._look(trial)
        for name in left_out.keys() & self._entries.keys():
            self._note(name, left_out[name])
            del self._entries[name], self._kinds[name]
        self._on_entry = on_entry
        with _draft(str(chunks.folder / "pickles")) as (file, _):
            self._dump(file, comparison, chunks)
            return chunks.finish(file)

    def _start_trial(self) -> Trial:
        return Trial(self._around, cache=self._cache)

    def _look(self, trial: Trial) -> Comparison:
        """Compare the kernel with a fresh one, and gather the entries."""
        graph, fresh_settings, self.doubts, copied = trial.describe()
        self._around["copied"] = context.notes["copied"] = copied
        sources = [
            *self._around["inputs"][0],
            *(text.decode(errors="replace") for text, _ in self._around["sources"].values()),
        ]
        context.notes["assigned"] = {name for source in sources for name in _ASSIGNED.findall(source)}
        changes, doubts = settings.compare(fresh_settings, sources)
        comparison = Comparison(Reader(self._shell), graph)
        self.doubts |= doubts | comparison.doubts
        changes += comparison.changes + _documentation_of(copied)
        variables, extras = _namespace_of(self._shell)
        # Code that runs while an object is unpickled may use imports, constants and functions, so those come first.
        early = (types.ModuleType, int, float, bool, str)
        self._add("variable", {name: value for name, value in variables.items() if id(type(value)) in map(id, early)})
        for number, change in enumerate(changes):
            self._add("optional change" if change.is_optional else "change", {f"{number} {change.name}": tuple(change)})
        self._add("variable", {name: value for name, value in variables.items() if type(value) is types.FunctionType})
        self._add("variable", variables)
        self._add("extra", extras)
        if lost.missing:
            self._add("extra", {"missing variables": dict(lost.missing)})
        return comparison

    def _add(self, kind: Kind, entries: dict[str, Any]) -> None:
        self._entries |= entries
        self._kinds |= dict.fromkeys(entries, kind)

    def _dump(self, file: BinaryIO, comparison: Comparison, chunks: Writer | None) -> None:
        """Write the entries, and again without some of them until all that are left go through."""
        while True:
            file.seek(0)
            file.truncate()
            file.write(archive.HEADER)
            pickler, failures, refusals = self._pickle(file, comparison)
            holders = self._holders(refusals, comparison)
            for name, reason in failures.items():
                self._drop(name, reason)
            for name, reason in holders.items():
                if self._kinds.get(name) == "variable" and not self._is_lost_itself(name, pickler):
                    self._note(name, reason)
                elif name not in failures:
                    failures[name] = self._drop(name, reason)
            if not arrays.find_overlaps() and not failures:
                break
        index = Index(self._kinds, self._around, pickler.paths())
        if chunks:
            archive.finish(file, [], index._replace(chunks=chunks.add_buffers(pickler.buffers)))
        else:
            archive.finish(file, pickler.buffers, index)

    def _is_lost_itself(self, name: str, pickler: Pickler) -> bool:
        key = id(self._entries[name])
        return key in pickler.refused and key not in pickler.kept_in_part

    def _pickle(
        self, file: BinaryIO, comparison: Comparison
    ) -> tuple[Pickler, dict[str, str], list[tuple[str, Any, str]]]:
        """Returns why each entry that failed whole did, and each refused object with the entry that met it first."""
        failures = {}
        refusals = []
        context.notes.pop("duckdb connections", None)
        pickler = Pickler(file.write, comparison, self._max_size, self._reserved)
        with _deep_recursion():
            for name, value in self._entries.items():
                known = len(pickler.refused)
                self._on_entry(name)
                try:
                    pickler.dump(value)
                except OSError:
                    raise
                except (Exception, SystemExit) as error:
                    failures[name] = (
                        str(error)
                        if isinstance(error, TooLarge | Refused)
                        else f"it cannot be pickled ({explain(error)})"
                    )
                    # A pickler remembers objects that it did not finish.
                    pickler = Pickler(id, comparison, self._max_size, self._reserved)
                else:
                    if len(pickler.refused) > known:
                        refusals += [(name, *refusal) for refusal in list(pickler.refused.values())[known:]]
        self._on_entry("")
        return pickler, failures, refusals

    def _holders(self, refusals: list[tuple[str, Any, str]], comparison: Comparison) -> dict[str, str]:
        """The reason for each entry that holds a refused object."""
        if not refusals:
            return {}
        reasons = {id(obj): reason for _, obj, reason in refusals}
        reasons = Holdings(self._entries.values(), comparison.owned.keys() | reasons.keys()).spread(reasons)
        found = {name: reason for name, _, reason in reversed(refusals)}
        return found | {name: reasons[id(value)] for name, value in self._entries.items() if id(value) in reasons}

    def _note(self, name: str, reason: str) -> None:
        if self._kinds[name] == "variable":
            is_holder = isinstance(self._entries[name], (dict, list, set)) or hasattr(self._entries[name], "__dict__")
            self.skipped.setdefault(name, reason + self._origins.of_variable(name, is_holder))
        elif self._kinds[name] == "change" and databases.is_about_a_database(reason):  # whose tables would go
            self.skipped[name.partition(" ")[2]] = reason
        elif self._kinds[name] == "change":
            self.doubts[name.partition(" ")[2]] = f"it has changed, and {reason}"

    def _drop(self, name: str, reason: str) -> str:
        """Leave an entry out. A cell's result becomes a `Lost`, or `_` would come to mean an earlier result."""
        self._note(name, reason)
        if name.startswith("Out[") and type(self._entries[name]) is not Lost:
            self._entries[name] = Lost(reason)
        else:
            del self._entries[name]
            del self._kinds[name]
        return reason

    def _note_load_failures(self, failures: dict[str, str], is_fatal: bool) -> None:
        """What only fails to load stays in the snapshot, since the user may mend the cause."""
        held = Holdings([self._entries[name] for name in failures], {id(self._shell)})
        already_lost = held.spread(dict.fromkeys(held.lost(), ""))
        for name, reason in failures.items():
            if is_fatal:
                self._drop(name, reason)
            elif id(self._entries[name]) not in already_lost:
                self._note(name, reason)


def _documentation_of(copied: list[str]) -> list[Change]:
    """The attributes of copied modules that a comparison leaves to the import."""
    modules = {name: sys.modules[name] for name in copied if name in sys.modules}
    return [
        Change(f"{name}.{key}", set_attribute, (module, key, value))
        for name, module in modules.items()
        for key, value in attributes_of(module).items()
        if key in ("__doc__", "__all__", "__annotations__")
    ]


def _namespace_of(shell: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The user's variables, and what is kept only if it can be: cells' results, and what startup files define."""
    variables = {}
    extras = {}
    for name, value in list(shell.user_ns.items()):
        if not isinstance(name, str) or _OWN.fullmatch(name):
            continue
        if name not in shell.user_ns_hidden or shell.user_ns_hidden[name] is not value:
            variables[name] = value
        elif not _IPYTHONS.fullmatch(name):
            extras[name] = value
    extras |= {f"Out[{number}]": value for number, value in reversed(shell.history_manager.output_hist.items())}
    return variables, extras


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    """Pickle takes several calls for each link of a chain, such as a linked list or a graph."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(_DEEPEST)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@contextlib.contextmanager
def _draft(path: str) -> Iterator[tuple[BinaryIO, str]]:
    """A private file beside `path`, which is removed unless it has been renamed."""
    try:
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(os.path.abspath(path)), prefix=".draft-")
        try:
            with open(descriptor, "w+b") as file:
                yield file, draft
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        raise RayKernelsError(
            f"The snapshot could not be written to {os.path.dirname(path)}: {error.strerror or error}. "
            "The kernel is as it was."
        ) from None
