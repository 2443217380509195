"""The files of an unattended run, from its node's mirror to the user's project."""

import io
import tarfile
import time

import pytest

from raykernels.sync import results
from raykernels.sync.folder import Folder


@pytest.fixture
def folders(tmp_path):
    for name in ("mirror", "project"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "input").write_text("input")
    return tmp_path / "mirror", tmp_path / "project"


def test_only_what_the_run_wrote_is_packed_and_the_rest_is_named(folders):
    mirror, project = folders
    before = results.stamps(Folder(mirror))
    (mirror / "deep/er").mkdir(parents=True)
    for name, size in {"deep/er/small": 10, "large": 100, ".hidden": 1}.items():
        (mirror / name).write_bytes(b"x" * size)
    (mirror / "link").symlink_to("/etc/passwd")
    left = results.pack(Folder(mirror), before, 50, archive := io.BytesIO())
    assert {name: why.split()[-1] for name, why in left.items()} == {
        ".hidden": "hidden",
        "link": "link",
        "large": "50,000",
    }
    archive.seek(0)
    assert results.unpack(archive, Folder(project), time.time_ns(), {}, None) == (["deep/er/small"], {}, {})


def test_a_file_that_is_open_for_writing_here_is_not_replaced(folders):
    mirror, project = folders
    (mirror / "input").write_text("the run's")
    results.pack(Folder(mirror), {}, 50, archive := io.BytesIO())
    archive.seek(0)
    with (project / "input").open("a") as held:
        unpacked = results.unpack(archive, Folder(project), time.time_ns() + 10**9, {}, None)
        held.write(", and more")
    assert (project / "input").read_text() == "input, and more"
    assert (project / unpacked.beside["input"]).read_text() == "the run's"


@pytest.mark.parametrize("name", ["../outside", "/outside", ".git/hooks/pre-commit", "home/clusters/a.json", "link/a"])
def test_what_a_node_sends_cannot_reach_beyond_the_projects_ordinary_files(folders, tmp_path, name):
    mirror, project = folders
    (project / "link").symlink_to(mirror)
    before = sorted(tmp_path.rglob("*"))
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo(name))
    archive.seek(0)
    assert list(results.unpack(archive, Folder(project), 0, {}, "home").failed) == [name]
    assert sorted(tmp_path.rglob("*")) == before
