"""File sync and cp between real folders, with both ends in this process and the calls encoded as on the link."""

import asyncio
import errno
import functools
import os
import random
import shutil
from pathlib import Path

import pytest
from mirrors import Node, on_a_loop, put, suspends, trash, tree, until, world  # noqa: F401

from raykernels.errors import InvalidRequest, KernelDied, RayKernelsError
from raykernels.sync import cp, mirror, operations, reconcile
from raykernels.sync import folder as folder_module
from raykernels.sync.index import Index
from raykernels.sync.project import Project
from raykernels.sync.workdir import Workdir
from raykernels.wire import files as wire
from raykernels.wire.files import PIECE, Stamp

# ruff: noqa: F811


@pytest.fixture(params=["inotify", "scanning", "by name"])
def platform(request, monkeypatch):
    if request.param != "inotify":
        monkeypatch.setattr(Index, "_start", lambda self: None)
    if request.param == "by name":
        monkeypatch.setattr(folder_module, "BY_DESCRIPTOR", False)


@on_a_loop
async def test_changes_go_out_before_a_cell_and_come_back_by_themselves(world, platform):
    large = random.Random(1).randbytes(3 * PIECE + 7)
    put(world.folder, {"data.csv": "a,b", "pkg/é x.py": "1", "large.bin": large, "run.sh": "true", "empty": ""})
    (world.folder / "results").mkdir()
    workdir, there, node = await world.kernel()
    assert tree(there) == tree(world.folder) and (there / "results").is_dir() and there.name == "project"

    node.calls.clear()
    put(world.folder, {"data.csv": "a,c"})
    (world.folder / "run.sh").chmod(0o755)
    (world.folder / "large.bin").touch()
    shutil.rmtree(world.folder / "pkg")
    await workdir.before_cell()
    assert sorted(node.written()) == ["data.csv", "run.sh"]
    assert tree(there) == tree(world.folder) and not (there / "pkg").exists() and os.access(there / "run.sh", os.X_OK)

    put(there, {"results/plot.png": large[::-1], "data.csv": "changed"})
    await until(lambda: (world.folder / "results/plot.png").exists())
    put(there, {"last.txt": "at the very end"})
    await workdir.close()
    assert tree(world.folder) == tree(there) and len(tree(there)) == 6
    assert world.notices == []


@on_a_loop
async def test_an_unchanged_folder_costs_no_call_and_no_wait(world):
    put(world.folder, {f"d{n % 20}/{n}.txt": str(n) for n in range(520)})  # more than one call names
    workdir, there, node = await world.kernel()
    assert len(tree(there)) == 520
    put(there, {"out.txt": "x"})
    await until((world.folder / "out.txt").exists)
    await workdir.before_cell()
    await until(lambda: isinstance(node.calls[-1], wire.FilesWait))
    node.calls.clear()
    for _ in range(5):
        assert not suspends(workdir.before_cell())
        workdir.after_cell()
        await asyncio.sleep(0.01)
    assert node.calls == []

    await workdir.close()
    _, again, node = await world.kernel()
    assert again == there and node.written() == []


@on_a_loop
async def test_a_folder_that_the_node_has_is_used_as_it_is(world):
    node = Node(world.root / "scratch")
    node.service.may_share = True
    workdir = Workdir(node, Project(world.folder, world.folder), world.notices.append)
    assert await workdir.open() == str(world.folder)
    assert not suspends(workdir.before_cell())
    await workdir.close()
    assert len(node.calls) == 1 and os.listdir(world.folder) == []
    with pytest.raises(InvalidRequest, match="not a folder"):
        await Workdir(node, Project(world.folder, world.folder / "absent"), print).open()


@on_a_loop
async def test_an_edit_is_newer_on_the_node_whatever_the_clocks_say(world):
    put(world.folder, {"helpers.py": "X = 1"})
    workdir, there, _ = await world.kernel()
    put(there, {"__pycache__/helpers.cpython-311.pyc": "stale"})
    before = (there / "helpers.py").stat().st_mtime
    put(world.folder, {"helpers.py": "X = 2"})
    os.utime(world.folder / "helpers.py", (1000, 1000))
    await workdir.before_cell()
    assert (there / "helpers.py").stat().st_mtime > before
    assert tree(there) == {"helpers.py": b"X = 2"}


@on_a_loop
async def test_a_file_changed_on_both_sides_keeps_both_versions(world):
    put(world.folder, {"notes.txt": "base", "same.txt": "base", "edited.txt": "base", "kind": "file"})
    workdir, there, _ = await world.kernel()
    put(world.folder, {"notes.txt": "mine", "same.txt": "alike", "edited.txt": "kept", "new/x": "folder"})
    put(there, {"notes.txt": "theirs", "same.txt": "alike", "new": "file"})
    (there / "edited.txt").unlink()
    (world.folder / "kind").unlink()
    put(world.folder, {"kind/now": "folder"})
    await workdir.before_cell()
    assert (there / "notes.txt").read_text() == "mine"
    await workdir.close()
    files = tree(world.folder)
    assert files == tree(there)
    copies = {name.partition(".")[0]: files.pop(name) for name in list(files) if ".kernel-" in name}
    assert copies == {"notes": b"theirs", "new": b"file"}
    assert set(files) == {"notes.txt", "same.txt", "edited.txt", "new/x", "kind/now"}
    assert world.told("changed both") == len(world.notices) == 2


@on_a_loop
async def test_a_write_during_the_copy_is_not_overwritten(world):
    put(world.folder, {"a.txt": "base"})
    workdir, there, node = await world.kernel()

    async def interfere(op):
        if isinstance(op, wire.FilesEdit):
            node.before = None
            put(there, {"a.txt": "just then"})

    node.before = interfere
    put(world.folder, {"a.txt": "mine"})
    await workdir.before_cell()
    assert sorted(tree(there).values()) == [b"just then", b"mine"]


@on_a_loop
async def test_what_the_kernel_deletes_is_kept_and_what_a_cleaner_deletes_is_sent_again(world, monkeypatch):
    monkeypatch.setattr(reconcile, "OUTPUTS_IN_TRASH", 3)
    put(world.folder, {"data/only.csv": "the only copy", "stays.txt": "x"})
    workdir, there, _ = await world.kernel()
    put(there, {"step1": "s1", "step2": "s2"})
    await until(lambda: len(tree(world.folder)) == 4)
    shutil.rmtree(there / "data")
    (there / "step1").unlink()
    await until(lambda: len(tree(world.folder)) == 2)
    (there / "step2").unlink()
    await workdir.close()
    assert tree(there) == {"stays.txt": b"x"}
    assert trash(world.folder) == [b"s2", b"the only copy"] and not (world.folder / "data").exists()
    assert world.told("The kernel deleted data/only.csv") == len(world.notices) == 1

    shutil.rmtree(there)
    await world.kernel()
    assert tree(there) == tree(world.folder) == {"stays.txt": b"x"}


@on_a_loop
async def test_a_file_that_the_kernel_deletes_as_soon_as_it_arrives_is_deleted_here(world):
    put(world.folder, {"brief": "1"})
    workdir, there, _ = await world.kernel()
    (there / "brief").unlink()
    await workdir.flush()
    assert tree(world.folder) == {}


@on_a_loop
async def test_a_folder_that_vanishes_deletes_nothing(world):
    put(world.folder, {"a.txt": "x"})
    workdir, there, _ = await world.kernel()
    world.folder.rename(world.root / "moved")
    await workdir.before_cell()
    assert world.told("not in sync") == 1 and tree(there) == {"a.txt": b"x"}
    (world.root / "moved").rename(world.folder)
    there.rename(there.with_name("moved"))
    put(world.folder, {"b.txt": "y"})
    await workdir.before_cell()
    assert tree(there) == tree(world.folder) == {"a.txt": b"x", "b.txt": b"y"}


@on_a_loop
async def test_a_problem_that_comes_back_is_told_again(world):
    put(world.folder, {"a.txt": "x"})
    workdir, _, _ = await world.kernel()
    for times in (1, 2):
        world.folder.rename(world.root / "moved")
        await workdir.before_cell()
        await workdir.before_cell()
        assert world.told("not in sync") == times
        (world.root / "moved").rename(world.folder)
        await workdir.before_cell()


@on_a_loop
async def test_each_edit_that_the_node_has_no_room_for_is_told(world, monkeypatch):
    def install(*arguments):
        if is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    real, is_full = operations._install, False
    monkeypatch.setattr(operations, "_install", install)
    workdir, there, _ = await world.kernel()
    edits = [(True, "input1", 1), (True, "input2", 2), (True, "input1", 3), (False, "input1", 3), (True, "input1", 4)]
    for number, (is_full, name, told) in enumerate(edits):
        put(world.folder, {name: str(number)})
        await workdir.before_cell()
        await workdir.flush()
        assert world.told("Could not sync") == told
        assert (tree(there).get(name) == str(number).encode()) is not is_full


@on_a_loop
async def test_what_is_left_out_is_named_once_and_listed(world, monkeypatch):
    monkeypatch.setenv("RAYKERNELS_SYNC_MAX_FILE_SIZE", "1k")
    monkeypatch.setenv("RAYKERNELS_HOME", str(world.folder / "state"))
    files = {".gitignore": "data/\n*.ckpt\n", ".env": "SECRET", "data/a.csv": "1", "big.bin": "x" * 1001}
    put(world.folder, files | {"env/pyvenv.cfg": "", "grows.txt": "small", "sub/.gitignore": "tmp", "sub/tmp": ""})
    (world.folder / os.fsdecode(b"caf\xe9")).touch()
    workdir, there, _ = await world.kernel()
    assert tree(there) == {"grows.txt": b"small"}
    [notice] = world.notices
    assert "data, sub/tmp (in .gitignore)" in notice and "big.bin (1001 B, over" in notice and "raykernels cp" in notice
    listed = dict(line.split("\t") for line in (there / ".raykernels-left-out").read_text().splitlines())
    assert {".env", "env", "data", "big.bin", "sub/tmp", "caf?", "state"} <= listed.keys()

    put(world.folder, {".raykernelsignore": "!data/\n", "grows.txt": "x" * 2000})
    await workdir.before_cell()
    assert tree(there) == {"data/a.csv": b"1"} and world.told("grows.txt") == 1

    put(there, {"epoch1.ckpt": "1", "model.pt": "partial", ".git/hooks/pre-commit": "x", "state/key": "x"})
    await until(lambda: world.told("epoch1.ckpt") and (world.folder / "model.pt").exists())
    put(there, {"epoch2.ckpt": "2", "model.pt": "x" * 2000})
    await workdir.close()
    assert (world.told(".ckpt"), world.told("model.pt (2 KiB")) == (1, 1)
    assert world.told(".git (hidden)") == 1
    assert world.told("state/key (not allowed") == 1
    assert not {"epoch1.ckpt", "model.pt", ".git/hooks/pre-commit", "state/key"} & tree(world.folder).keys()
    assert (there / "model.pt").stat().st_size == 2000


@on_a_loop
async def test_ignoring_a_file_later_deletes_it_nowhere(world):
    put(world.folder, {"a.csv": "1"})
    workdir, there, _ = await world.kernel()
    put(world.folder, {".gitignore": "*.csv"})
    await workdir.before_cell()
    await workdir.close()
    assert (there / "a.csv").exists() and (world.folder / "a.csv").exists()


@on_a_loop
async def test_past_the_limits_the_small_things_still_go(world, monkeypatch):
    monkeypatch.setenv("RAYKERNELS_SYNC_MAX_FILES", "40")
    wanted = {"helpers.py": b"1", "data.csv": b"2", "src/a.py": b"3"}
    put(world.folder, wanted | {f"{top}/{n}": "" for top in ("Music", "photos") for n in range(50)})
    workdir, there, _ = await world.kernel()
    assert tree(there) == wanted
    assert world.told("Music, photos (past the limit of 40 files") == len(world.notices) == 1

    # The folder appears whole, since a scan in another thread could rightly fetch it while it was still small.
    put(world.root, {f"unpacked/{n}": "" for n in range(60)})
    (world.root / "unpacked").rename(there / "unpacked")
    put(there, {"out.txt": "4"})
    await until(lambda: world.told("Staying on the node") and (world.folder / "out.txt").exists())
    assert not (world.folder / "unpacked").exists()

    put(world.folder, {".raykernelsignore": "Music\nphotos/[1-4]*\n"})
    await workdir.before_cell()
    assert len(os.listdir(there / "photos")) == 6

    monkeypatch.setenv("RAYKERNELS_SYNC_MAX_TOTAL", "lots")
    with pytest.raises(InvalidRequest, match="RAYKERNELS_SYNC_MAX_TOTAL"):
        await world.kernel()


@on_a_loop
async def test_links_lead_nowhere_on_either_side(world, platform):
    outside = world.root / "outside"
    put(outside, {"secret": "s"})
    put(world.folder, {"sub/a": "1", "b": "2"})
    (world.folder / "out").symlink_to(outside)
    (world.folder / "secret").symlink_to(outside / "secret")
    os.mkfifo(world.folder / "pipe")
    workdir, there, node = await world.kernel()
    assert tree(there) == {"sub/a": b"1", "b": b"2"} and world.told("out, pipe, secret (a link")

    shutil.rmtree(there / "sub")
    (there / "b").unlink()
    (there / "sub").symlink_to(outside)
    (there / "b").symlink_to(outside / "secret")
    put(there, {"out/planted": "x", "secret": "x"})
    put(world.folder, {"sub/new": "3", "b": "4"})
    await workdir.before_cell()
    await workdir.close()
    assert tree(outside) == {"secret": b"s"} and world.told("Could not sync")
    assert (world.folder / "sub/a").exists() and not (world.folder / "sub/secret").exists()

    root, source = str(there), Stamp("file")
    for path in ("sub/secret", "b", "../../../../outside/secret", str(outside / "secret"), "a//b", "a\0"):
        [read] = await node.call(wire.FilesRead(root, [(path, 0, 10)]))
        edits = [wire.Write(path, None, source, b"x"), wire.Extend(path, 0, b"x", 0), wire.Rename("secret", path)]
        assert read.problem and all(outcome.problem for outcome in await node.call(wire.FilesEdit(root, edits)))
    for root in (outside, there / "sub", there / "../../../../outside"):
        with pytest.raises(RayKernelsError):
            await node.call(wire.FilesRead(str(root), [("secret", 0, 10)]))
    assert tree(outside) == {"secret": b"s"}


@pytest.mark.parametrize("second", ["a", "b"])
@on_a_loop
async def test_two_kernels_share_a_folder_on_one_node_or_two(world, second):
    put(world.folder, {"x": "0"})
    (one, here, _), (two, there, _) = await asyncio.gather(world.kernel("a"), world.kernel(second))
    assert (here == there) == (second == "a")
    for version in "123":
        put(world.folder, {"x": version})
        await one.before_cell()
    put(world.folder, {"x": "4"})
    put(here, {"result": "from one"})
    await until((world.folder / "result").exists)
    await two.before_cell()
    await one.before_cell()
    assert tree(here) == tree(there) == tree(world.folder) == {"x": b"4", "result": b"from one"}
    assert world.notices == []


@on_a_loop
async def test_a_kernel_that_moves_finds_its_folder_again(world):
    put(world.folder, {"x": "1", "gone": "1"})
    workdir, first, node = await world.kernel("a")
    put(first, {"made": "3"})
    await workdir.flush()
    workdir.pause()
    node.calls.clear()
    put(world.folder, {"x": "2"})
    (world.folder / "gone").unlink()
    await workdir.before_cell()
    workdir.after_cell()
    assert node.calls == []

    for scratch in ("scratch-b", "scratch-a"):
        node.service.close()
        node.__init__(world.root / scratch)
        there = Path(await workdir.open())
        await workdir.before_cell()
        assert there.relative_to(world.root / scratch) == first.relative_to(world.root / "scratch-a")
        assert tree(there) == {"x": b"2", "made": b"3"}
    assert world.notices == []


@on_a_loop
async def test_a_silent_node_holds_up_neither_a_cell_nor_the_end(world, monkeypatch):
    workdir, there, node = await world.kernel()
    monkeypatch.setattr(mirror, "STALL", 0.1)
    monkeypatch.setattr(mirror, "_SLOW", 0.1)
    monkeypatch.setattr(mirror, "CLOSE_STALL", 0.1)
    back = asyncio.Event()
    node.before = lambda op: back.wait()
    put(world.folder, {"x": "1"})
    await workdir.before_cell()
    assert world.told("without your latest changes")
    back.set()
    await until((there / "x").exists)
    back.clear()
    put(there, {"late": "2"})
    await workdir.close()
    workdir.kernel_ended()
    assert world.told(f"It stays on its node, in {there}")
    workdir, _, _ = await world.kernel(cell=False)
    await until((world.folder / "late").exists)


@on_a_loop
async def test_closing_releases_everything(world):
    put(world.folder, {"x": "1"})
    await (await world.kernel())[0].close()
    held = len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks())
    for cell in (True, False, True):
        await (await world.kernel(cell=cell))[0].close()
        world.opened[-1][0].leave([])
        world.opened[-1][1].service.close()
    await until(lambda: len(os.listdir("/proc/self/fd")) <= held[0] and len(asyncio.all_tasks()) <= held[1])


@pytest.mark.parametrize("seed", range(4))
@on_a_loop
async def test_random_work_on_both_sides_converges_and_loses_nothing(world, seed):
    chance, serial = random.Random(seed), iter(range(10**6))
    workdir, there, _ = await world.kernel()
    alive = set()

    def change(path):
        if path.exists():
            alive.difference_update(tree(path).values() if path.is_dir() else [path.read_bytes()])
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if chance.random() < 0.75 and not any(parent.is_file() for parent in path.parents):
            alive.add(content := str(next(serial)).encode())
            put(path.parent, {path.name: content})

    for _ in range(150):
        # Between batches, since no filesystem can check a file and replace it in one step.
        async with workdir._mirror._ledger.held():
            change(chance.choice([world.folder, there]).joinpath(*chance.choices("abc", k=chance.randint(1, 3))))
        if chance.random() < 0.2:
            await workdir.before_cell()
            workdir.after_cell()
    await workdir.before_cell()
    await workdir.close()
    await (await world.kernel())[0].close()
    assert tree(world.folder) == tree(there)
    assert alive and alive <= {*tree(there).values(), *trash(world.folder)}


@on_a_loop
async def test_cp_moves_folders_either_way_and_skips_what_is_there(world):
    node, back = Node(world.root / "scratch"), world.root / "back"
    (world.root / "scratch").mkdir()
    files = {"a.bin": random.Random(2).randbytes(2 * PIECE + 1), ".env": b"1", "deep/er/b": b""}
    put(world.folder, files)
    (world.folder / "link").symlink_to("/")
    summary = await cp.upload(node, str(world.folder), "in/data")
    assert (summary.copied, summary.skipped, summary.failed) == (3, ["project/link"], {})
    assert tree(world.root / "scratch/in/data") == files
    again = await cp.upload(node, str(world.folder), "in/data")
    assert (again.copied, again.unchanged) == (0, 3)

    await cp.download(node, "in/data", f"{back}/")
    await cp.download(node, "in/data/a.bin", str(back))
    await cp.download(node, ".", str(back / "all"))
    assert tree(back / "data") == tree(back / "all/in/data") == files and (back / "a.bin").exists()
    for source, message in (("absent", "does not exist"), ("../project", "outside"), (str(world.folder), "outside")):
        with pytest.raises(InvalidRequest, match=message):
            await cp.download(node, source, str(back))


@pytest.mark.parametrize("direction", ["upload", "download"])
@pytest.mark.parametrize("rewritten", [False, True])
@on_a_loop
async def test_cp_resumes_unless_the_source_has_changed(world, direction, rewritten):
    scratch = world.root / "scratch"
    scratch.mkdir()
    node, content = Node(scratch), random.Random(3).randbytes(30 * PIECE)
    source, target = (world.folder, scratch) if direction == "upload" else (scratch, world.folder)
    put(source, {"model.pt": content})
    put(target, {"model.pt": "the old one"})

    def pieces():
        return sum(isinstance(op, wire.FilesRead | wire.FilesEdit) for op in node.calls)

    async def die(op):
        if pieces() > 20:
            raise KernelDied("gone")

    node.before = die
    copy = functools.partial(getattr(cp, direction), node, str(source / "model.pt"), str(target / "model.pt"))
    with pytest.raises(KernelDied):
        await copy()
    assert (target / "model.pt").read_text() == "the old one"
    if rewritten:
        put(source, {"model.pt": (content := content[::-1])})
    node.before, node.calls = None, []
    await copy()
    assert os.listdir(target) == ["model.pt"] and (target / "model.pt").read_bytes() == content
    assert (pieces() >= 30) == rewritten
