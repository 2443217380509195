"""Copying a file or a folder to or from a kernel's node, whatever its size and whatever ignores it."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InvalidRequest, RayKernelsError
from ..net.rpc import Remote
from ..wire import files as wire
from ..wire.files import FOLDER, OTHER, Outcome, Stamp
from .folder import Folder, printable
from .rules import OURS
from .transfer import Copied, Copier, Here, Job, Side

Progress = Callable[[int, int], None]
"""Called with the bytes done and their total."""
_ATTEMPTS = 3


@dataclass
class Summary:
    target: str
    copied: int = 0
    size: int = 0
    unchanged: int = 0
    skipped: list[str] = field(default_factory=list)
    """Links and special files."""
    failed: dict[str, str] = field(default_factory=dict)


async def upload(remote: Remote, source: str, target: str, progress: Progress | None = None) -> Summary:
    here, path = _local(source)
    there, far = await _far(remote, target)
    name = Path(source).name if Path(source).name not in ("", "..") else path
    return await _copy(here, path, there, far, name, _names_folder(target), progress)


async def download(remote: Remote, source: str, target: str, progress: Progress | None = None) -> Summary:
    there, far = await _far(remote, source)
    here, path = _local(target)
    name = posixpath.basename(posixpath.join(there.root, far).rstrip("/"))
    return await _copy(there, far, here, path, name, _names_folder(target), progress)


def _names_folder(text: str) -> bool:
    return text.replace("\\", "/").rpartition("/")[2] in ("", ".", "..", "~")


def _local(text: str) -> tuple[Side, str]:
    """A link that the user names is followed; those found under it are not."""
    path = Path(_plain(text)).expanduser().resolve()
    base = next((parent for parent in path.parents if parent.is_dir()), path)
    return Side(Here(Folder(base)), printable(str(base))), "/".join(path.relative_to(base).parts)


async def _far(remote: Remote, text: str) -> tuple[Side, str]:
    root, path = await remote.call(wire.FilesLocate(_plain(text)))
    return Side(remote, root), path


def _plain(text: str) -> str:
    if "\0" in text or printable(text) != text:
        raise InvalidRequest(f"{text!r} is not a usable path. It must be UTF-8 text.")
    return text


async def _copy(
    source: Side, origin: str, target: Side, goal: str, name: str, into: bool, progress: Progress | None
) -> Summary:
    [stamp], [found] = await source.look([origin]), await target.look([goal])
    if stamp is None or stamp == OTHER:
        problem = "does not exist" if stamp is None else "is, or lies under, a link or something unreadable"
        raise InvalidRequest(f"{posixpath.join(source.root, origin)} {problem}. Name a file or a folder.")
    # A folder goes into another only when told to, so that running the command again means the same.
    if into or (found == FOLDER and stamp != FOLDER):
        goal = posixpath.join(goal, name)
    summary = Summary(posixpath.join(target.root, goal))

    def mapped(path: str) -> str:
        return posixpath.join(goal, path[len(origin) :].lstrip("/")).rstrip("/")

    tree = await _walk(source, origin, stamp)
    summary.skipped = [path for path, stamp in tree.items() if stamp == OTHER]
    folders: list[wire.AnyEdit] = [wire.MakeFolder(mapped(path)) for path, stamp in tree.items() if stamp == FOLDER]
    for edit, outcome in zip(folders, await target.edit(folders), strict=True):
        if outcome.problem:
            raise RayKernelsError(
                f"Cannot make the folder {posixpath.join(target.root, edit.path)}: {outcome.problem}."
            )

    paths = [path for path, stamp in tree.items() if stamp.kind == "file"]
    for _ in range(_ATTEMPTS):
        jobs = await _jobs(source, target, {path: mapped(path) for path in paths}, summary)
        paths = await _run(source, target, jobs, summary, progress)
    return summary


async def _walk(side: Side, top: str, stamp: Stamp) -> dict[str, Stamp]:
    tree, folders = {top: stamp}, [top] if stamp == FOLDER else []
    while folders:
        folder, after = folders.pop(), ""
        while page := await side.call(wire.FilesList(side.root, folder, after)):
            after = max(page)
            for name, stamp in page.items():
                if "/" in name or name in ("", ".", ".."):
                    raise RayKernelsError(f"The node listed {name!r}, which is not a file's name.")
                if not name.startswith(f"{OURS}-"):
                    tree[path := posixpath.join(folder, name)] = stamp
                    folders += [path] * (stamp == FOLDER)
    return tree


async def _jobs(source: Side, target: Side, targets: dict[str, str], summary: Summary) -> list[Job]:
    stamps, found = await source.look(list(targets)), await target.look(list(targets.values()))
    jobs = []
    for (path, goal), stamp, old in zip(targets.items(), stamps, found, strict=True):
        summary.failed.pop(path, None)
        if stamp is None or stamp.kind != "file":
            summary.failed[path] = "it is no longer a file"
        elif old and old.kind != "file":
            summary.failed[path] = f"{posixpath.join(target.root, goal)} is a folder, a link, or under a link"
        else:
            jobs.append(Job(path, goal, stamp, old))
    alike = [job for job in jobs if job.replaces and job.replaces.size == job.stamp.size]
    ours = await source.digest([(job.source, job.stamp.size) for job in alike])
    theirs = await target.digest([(job.target, job.stamp.size) for job in alike])
    same = {job.source for job, a, b in zip(alike, ours, theirs, strict=True) if a.stamp and a.data == b.data}
    summary.unchanged += len(same)
    return [job for job in jobs if job.source not in same]


async def _run(source: Side, target: Side, jobs: list[Job], summary: Summary, progress: Progress | None) -> list[str]:
    """Returns the files that changed on the way."""
    moved, total, again = 0, sum(job.stamp.size for job in jobs), []

    def advanced(size: int) -> None:
        nonlocal moved
        moved += size
        if progress:
            progress(moved, total)

    def done(job: Job, result: Copied | Outcome) -> None:
        if isinstance(result, Copied):
            summary.copied, summary.size = summary.copied + 1, summary.size + result.source.size
        else:
            summary.failed[job.source] = result.problem or ""
            again.extend([job.source] * result.stale)

    await Copier(source, target, "cp", advanced).copy(jobs, done)
    return again
