"""What moves with a kernel from one node to another."""

import io
import os

import pytest
from mirrors import on_a_loop, put, tree, until, world  # noqa: F401

from raykernels.sync import carry
from raykernels.sync.carry import Carrier
from raykernels.sync.folder import file_time_now
from raykernels.sync.service import FileService

# ruff: noqa: F811


class Stay:
    """A kernel's time on one node."""

    def __init__(self, root, node, files=None):
        self.scratch, self.home = root / f"scratch-{node}", root / f"home-{os.urandom(4).hex()}"
        self.tmp = self.home / "tmp"
        self.tmp.mkdir(parents=True)
        self.scratch.mkdir(exist_ok=True)
        self.carrier = Carrier(self.scratch, files or FileService(self.scratch))

    def move_to(self, other, limit=1000):
        archive, selection = io.BytesIO(), self.carrier.select(self.tmp, limit)
        self.carrier.pack(selection, self.home, self.tmp, archive)
        return selection, other.carrier.unpack(archive, other.tmp)


@on_a_loop
async def test_what_the_kernel_made_moves_and_what_the_user_has_does_not(world):
    put(world.root / "scratch-a", {"before": "another kernel's"})
    await until(lambda: file_time_now() > (world.root / "scratch-a/before").stat().st_ctime_ns)
    put(world.folder, {".gitignore": "*.ckpt", "sent.csv": "1"})
    first, second = Stay(world.root, "a"), Stay(world.root, "b")
    workdir, there, node = await world.kernel("a")
    first.carrier._files = node.service
    put(there, {"fetched.csv": "2", "best.ckpt": "3", ".cache/x": "4", "../above": "5", "__pycache__/a.pyc": ""})
    put(first.scratch, {"cache/y": "6", ".packages/z": ""})
    put(first.tmp, {"z": "7"})
    (first.tmp / "empty").mkdir()
    (first.scratch / "link").symlink_to("/etc")
    await workdir.flush()
    put(there, {"late.csv": "8"})
    first.move_to(second)
    assert os.readlink(second.scratch / "link") == "/etc"
    assert sorted(tree(second.scratch).values()) == [b"3", b"4", b"5", b"6", b"8"]
    assert sorted(os.listdir(second.tmp)) == ["empty", "z"]


@on_a_loop
async def test_with_no_client_the_whole_mirror_moves(world):
    put(world.folder, {"sent.csv": "1"})
    workdir, there, node = await world.kernel("a")
    await workdir.close()
    first, second = Stay(world.root, "a", node.service), Stay(world.root, "b")
    assert first.carrier.unfetched_mirror() is None
    put(there, {"made.csv": "2"})
    assert first.carrier.unfetched_mirror() == there
    first.move_to(second)
    assert sorted(tree(second.scratch).values()) == [b"1", b"2"]


def test_what_is_past_the_limit_is_skipped_by_name(tmp_path):
    first, second = Stay(tmp_path, "a"), Stay(tmp_path, "b")
    put(first.scratch, {"small": "1", "large": "x" * 1000})
    selection, _ = first.move_to(second)
    assert list(selection.skipped) == [f"file {first.scratch}/large"]
    assert tree(second.scratch) == {"small": b"1"}


def test_on_coming_back_the_kernels_own_old_version_is_replaced_and_anothers_is_kept(tmp_path):
    first, second, third = Stay(tmp_path, "a"), Stay(tmp_path, "b"), Stay(tmp_path, "a")
    put(first.scratch, {"mine": "1"})
    first.move_to(second)
    put(second.scratch, {"mine": "22", "both": "the kernel's"})
    put(first.scratch, {"both": "another's"})
    _, arrival = second.move_to(third)
    [aside] = third.scratch.glob("both.earlier-*")
    assert tree(third.scratch) == {"mine": b"22", "both": b"the kernel's", aside.name: b"another's"}
    assert aside.name in arrival.notices[0]


def test_a_link_on_the_new_node_is_not_followed(tmp_path):
    first, second = Stay(tmp_path, "a"), Stay(tmp_path, "b")
    put(first.scratch, {"folder/planted": "1"})
    (tmp_path / "outside").mkdir()
    (second.scratch / "folder").symlink_to(tmp_path / "outside")
    first.move_to(second)
    assert os.listdir(tmp_path / "outside") == []
    assert (second.scratch / "folder/planted").exists()


@pytest.mark.parametrize(("node", "lost"), [("a", 0), ("b", 1)])
def test_shared_scratch_is_not_packed_but_is_checked_on_arrival(tmp_path, monkeypatch, node, lost):
    monkeypatch.setattr(carry, "is_shared", lambda path: True)
    first = Stay(tmp_path, "a")
    put(first.scratch, {"large": "x" * 2000})
    selection, arrival = first.move_to(Stay(tmp_path, node))
    assert selection.skipped == {}
    assert len(arrival.skipped) == lost


def test_a_kernel_that_deleted_its_tmpdir_still_moves(tmp_path):
    first, second = Stay(tmp_path, "a"), Stay(tmp_path, "b")
    put(first.scratch, {"kept": "1"})
    first.tmp.rmdir()
    first.move_to(second)
    assert tree(second.scratch) == {"kept": b"1"}


def test_a_file_that_cannot_be_read_is_skipped_by_name(tmp_path):
    first, second = Stay(tmp_path, "a"), Stay(tmp_path, "b")
    (first.scratch / "locked").touch(mode=0)
    selection, _ = first.move_to(second)
    assert "permissions" in selection.skipped[f"file {first.scratch}/locked"]


def test_the_files_that_got_another_name_are_all_counted(tmp_path):
    first, second = Stay(tmp_path, "a"), Stay(tmp_path, "b")
    put(first.scratch, dict.fromkeys(map(str, range(25)), "ours"))
    put(second.scratch, dict.fromkeys(map(str, range(25)), "another's"))
    _, arrival = first.move_to(second)
    assert "5 more such files" in arrival.notices[-1]
