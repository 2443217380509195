"""Both ends of a mirror in one process, between real folders, with the calls encoded as on the link."""

import asyncio
import functools
import time
from pathlib import Path

import pytest

from raykernels.net.rpc import Dispatcher
from raykernels.sync import reconcile
from raykernels.sync.project import resolve
from raykernels.sync.service import FileService
from raykernels.sync.workdir import Workdir
from raykernels.wire import files as wire
from raykernels.wire.calls import call_of, encode, result_of


class Node:
    """A kernel's actor, as far as files go."""

    def __init__(self, scratch):
        self.service = FileService(scratch)
        self.service.may_share = False
        self.dispatcher = Dispatcher(self.service)
        self.calls = []
        self.traffic = 0
        self.before = None

    async def call(self, op):
        self.calls.append(op)
        if self.before:
            await self.before(op)
        call = call_of(1, op)
        answer = await asyncio.shield(self.dispatcher.answer(call))
        sizes = len(encode(call)), len(encode(answer))
        assert max(sizes) < 1.1 * 2**20
        self.traffic += sum(sizes)
        return result_of(op, answer)

    def written(self):
        edits = [edit for op in self.calls if isinstance(op, wire.FilesEdit) for edit in op.edits]
        return [e.path for e in edits if isinstance(e, wire.Write | wire.Finish) and not e.path.startswith(".ray")]


class World:
    def __init__(self, tmp_path):
        self.root, self.folder = tmp_path, tmp_path / "project"
        self.folder.mkdir()
        self.notices = []
        self.opened = []

    async def kernel(self, node="a", *, cell=True, within=""):
        end = Node(self.root / f"scratch-{node}")
        workdir = Workdir(end, resolve(self.folder / within, self.folder), self.notices.append)
        self.opened.append((workdir, end))
        end.service.cwd = Path(await workdir.open())
        if cell:
            await workdir.before_cell()
        return workdir, end.service.cwd, end

    def told(self, text):
        return sum(text in notice for notice in self.notices)


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYKERNELS_HOME", str(tmp_path / "home"))
    return World(tmp_path)


def on_a_loop(test):
    @functools.wraps(test)
    def run(world, *args, **kwargs):
        async def main():
            try:
                await test(world, *args, **kwargs)
            finally:
                for workdir, node in world.opened:
                    workdir.leave([])
                    node.service.close()

        asyncio.run(main())

    return run


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


def put(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def tree(folder):
    paths = [path for path in folder.rglob("*") if not path.relative_to(folder).parts[0].startswith(".raykernels")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


async def end(workdir, node):
    """The kernel's process has exited."""
    await node.service.drain()
    workdir.kernel_ended()


def trash(folder):
    return sorted(tree(folder / reconcile.TRASH).values())


def suspends(coroutine):
    try:
        coroutine.send(None)
    except StopIteration:
        return False
    coroutine.close()
    return True
