"""No write is lost to the mirror, whether its file is open or mapped, and on whichever side."""

import contextlib
import itertools
import mmap
import os
import random
import shutil
import sqlite3
import sys
import threading
import time

import pytest
from mirrors import end, on_a_loop, put, trash, tree, until, world  # noqa: F401

from raykernels.sync import cp, service, writers
from raykernels.sync.folder import Folder
from raykernels.sync.operations import perform
from raykernels.wire import files as wire

# ruff: noqa: F811


def append(path):
    return open(path, "ab", buffering=0)


def mapped(path):
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def database(path):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript("pragma journal_mode=wal; pragma synchronous=off; create table if not exists t(n)")
    return connection


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return [n for (n,) in connection.execute("select n from t")]


@on_a_loop
async def test_touching_the_local_copy_of_a_log_loses_no_line(world):
    workdir, there, node = await world.kernel()
    with append(there / "log.txt") as log:
        log.write(b"one\n")
        await workdir.flush()
        (world.folder / "log.txt").touch()
        await workdir.before_cell()
        log.write(b"two\n")
    await end(workdir, node)
    assert tree(world.folder) == {"log.txt": b"one\ntwo\n"}
    assert world.notices == []


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "left open"])
@on_a_loop
async def test_querying_the_local_copy_of_a_database_loses_no_row(world, closes):
    workdir, there, node = await world.kernel()
    with contextlib.closing(database(there / "runs.db")) as kernels:
        kernels.execute("insert into t values (1)")
        await workdir.flush()
        assert rows(world.folder / "runs.db") == [1]
        await workdir.before_cell()
        kernels.execute("insert into t values (2)")
        await until(lambda: world.told("The kernel's version keeps the name"))
        kernels.execute("insert into t values (3)")
        if closes:
            kernels.close()
        await end(workdir, node)
    assert rows(world.folder / "runs.db") == [1, 2, 3]
    assert [rows(path) for path in world.folder.glob("runs.local-*.db")] == [[1]]


@on_a_loop
async def test_a_database_that_is_open_on_both_sides_is_left_alone_until_one_closes_it(world):
    workdir, there, _ = await world.kernel()
    with contextlib.closing(database(there / "runs.db")) as kernels:
        await workdir.flush()
        with contextlib.closing(database(world.folder / "runs.db")):
            kernels.execute("insert into t values (1)")
            assert await workdir.flush() == "runs.db is open for writing on both sides"
        assert await workdir.flush() is None
        assert rows(world.folder / "runs.db") == [1]


@pytest.mark.parametrize("holder", ["kernel", "user"])
@on_a_loop
async def test_a_change_waits_until_the_other_side_has_closed_the_file(world, holder):
    put(world.folder, {"edited": "1", "deleted": "1"})
    workdir, there, _ = await world.kernel()
    held, other = (there, world.folder) if holder == "kernel" else (world.folder, there)
    with append(held / "edited"), append(held / "deleted"):
        put(other, {"edited": "22"})
        (other / "deleted").unlink()
        await workdir.before_cell()
        await until(lambda: world.told("is open for writing") == 2)
        assert tree(held) == {"edited": b"1", "deleted": b"1"}
    await workdir.before_cell()
    await until(lambda: os.listdir(there) == ["edited"] and tree(held) == {"edited": b"22"})
    await workdir.flush()
    with append(held / "edited"):
        put(other, {"edited": "333"})
        await workdir.before_cell()
        await until(lambda: world.told("is open for writing") == 3)


@pytest.mark.parametrize("side", ["kernel", "user"])
@on_a_loop
async def test_a_write_through_a_map_arrives_although_the_stamp_is_the_same(world, side):
    put(world.folder, {"array": "...."})
    workdir, there, _ = await world.kernel()
    source, target = (there, world.folder) if side == "kernel" else (world.folder, there)
    with mapped(source / "array") as array:
        for at in range(2):  # only the first write to a page changes the file's time
            array[at] = ord("x")
            await workdir.flush()
        assert (target / "array").read_text() == "xx.."
        array[2] = ord("x")
    await workdir.before_cell()
    await until(lambda: (target / "array").read_text() == "xxx.")


@on_a_loop
async def test_cp_does_not_replace_a_file_under_its_writer(world):
    _, there, node = await world.kernel()
    put(world.root, {"new": "new"})
    with append(there / "log"):
        summary = await cp.upload(node, str(world.root / "new"), "log")
    assert summary.failed == {"new": "a program has it open for writing"}


@pytest.mark.parametrize("method", ["lease", "process list", "lsof"])
def test_writers_are_found_and_readers_are_not(tmp_path, monkeypatch, method):
    def no_lease(fd):
        raise OSError("not on this filesystem")

    if method != "lease":
        monkeypatch.setattr(writers, "Lease", no_lease)
    elif sys.platform != "linux":
        pytest.skip("needs leases")
    if method == "lsof":
        if not shutil.which("lsof"):
            pytest.skip("needs lsof")
        monkeypatch.setattr(writers, "_possibly_written", lambda: [(str(path), False) for path in tmp_path.iterdir()])
    names = ["written", "mapped", "read", "closed"]
    put(tmp_path, dict.fromkeys(names, "x"))
    with append(tmp_path / "written"), mapped(tmp_path / "mapped"), open(tmp_path / "read"):
        assert perform(Folder(tmp_path), wire.FilesWriters("", names)) == [True, True, False, False]


@pytest.mark.skipif(sys.platform != "linux", reason="needs leases")
def test_a_writer_that_arrives_during_the_rename_gets_its_file_back(tmp_path, monkeypatch):
    put(tmp_path, {"log": "old "})
    folder, replace, leases = Folder(tmp_path), os.replace, []

    def write():
        with append(tmp_path / "log") as log:
            log.write(b"late")

    def arrive_then_replace(*arguments, **options):
        monkeypatch.setattr(os, "replace", replace)
        writer.start()
        while not leases[0].broken():
            time.sleep(0.001)
        replace(*arguments, **options)

    writer, lease = threading.Thread(target=write), writers.Lease
    monkeypatch.setattr(writers, "Lease", lambda fd: leases.append(lease(fd)) or leases[-1])
    monkeypatch.setattr(os, "replace", arrive_then_replace)
    old = folder.look("log")
    outcomes = perform(folder, wire.FilesEdit("", [wire.Write("log", old, old, b"new")]))
    writer.join()
    assert outcomes == [wire.BEING_WRITTEN]
    assert tree(tmp_path) == {"log": b"old late"}


@on_a_loop
async def test_a_client_that_missed_the_end_says_where_the_files_are(world, monkeypatch):
    monkeypatch.setattr(service, "DRAIN_STALL", 0.05)
    workdir, there, node = await world.kernel()
    workdir.pause()
    await end(workdir, node)
    assert world.told(f"raykernels cp KERNEL:{there} recovered") == 1


@pytest.mark.parametrize(("node", "told"), [("a", 0), ("b", 1)])
@on_a_loop
async def test_the_next_kernel_says_what_a_vanished_client_could_not(world, node, told):
    workdir, there, _ = await world.kernel("a")
    put(there, {".result": ""})
    await workdir.flush()
    workdir.leave([world.notices.pop()])
    (there / ".result").unlink()
    await world.kernel(node)
    await world.kernel(node)
    assert world.told(".result") == 1
    assert world.told(f"KERNEL:{there} recovered") == told


class Writer:
    """Writes tokens that occur nowhere else, by appending or through a map. It never overwrites one."""

    def __init__(self, path, maps):
        self.path, self.file = path, append(path)
        self.map = None
        if maps:
            self.at = self.file.seek(0, os.SEEK_END)
            self.file.write(b"." * 800)
            self.map = mapped(path)
            self.file.close()

    def write(self, token):
        if self.map is None:
            self.file.write(token)
        else:
            self.map[self.at : self.at + len(token)] = token
            self.at += len(token)

    def close(self):
        (self.file if self.map is None else self.map).close()


@pytest.mark.parametrize("seed", range(8))
@on_a_loop
async def test_every_byte_written_reaches_the_users_machine_or_is_named(world, seed):
    """The writers run while the mirror works, on threads of its own. Nothing holds it still for them."""
    chance, serial = random.Random(seed), itertools.count()
    put(world.folder, {".gitignore": "*.ckpt"})
    workdir, there, node = await world.kernel()
    held, written = [], set()

    def write(writer):
        written.add(token := b"<%d>" % next(serial))
        writer.write(token)

    for _ in range(100):
        path = chance.choice([world.folder, there]) / chance.choice(["a.log", "b.db", "b.db-wal", "c.ckpt"])
        match chance.choices(["open", "write", "close", "once", "touch", "cell", "sync"], [3, 8, 3, 3, 2, 3, 1])[0]:
            case "open":
                held.append(Writer(path, maps=chance.random() < 0.4))
            case "write" if held:
                write(chance.choice(held))
            case "close" if held:
                held.pop(chance.randrange(len(held))).close()
            case "once":
                with contextlib.closing(Writer(path, maps=False)) as writer:
                    write(writer)
            case "touch":
                path.touch()
            case "cell":
                await workdir.before_cell()
                workdir.after_cell()
            case "sync":
                await workdir.flush()
    for writer in held:
        write(writer)
        if writer.path.is_relative_to(there):
            writer.close()
    await end(workdir, node)
    for writer in held:
        writer.close()

    notices = " ".join(text for text in world.notices if text.startswith(("Staying", "Could not")) or "differ" in text)
    named = [content for name, content in tree(there).items() if name in notices]
    everything = b"".join([*tree(world.folder).values(), *trash(world.folder), *named])
    assert {token for token in written if token not in everything} == set()
