"""What the arguments `workdir` and `project` resolve to."""

import pytest

from raykernels.errors import InvalidRequest
from raykernels.jupyter import kernelspec, options
from raykernels.sync.project import Project, resolve


@pytest.fixture
def notebooks(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    (tmp_path / "me/proj/notebooks").mkdir(parents=True)
    return tmp_path / "me/proj/notebooks"


def test_by_default_the_workdir_is_the_project(notebooks):
    (notebooks.parent / ".git").mkdir()
    assert resolve(notebooks) == Project(notebooks, notebooks)
    assert resolve() is None


@pytest.mark.parametrize("mark", [".git", "pyproject.toml", ".raykernelsignore"])
def test_auto_is_the_nearest_marked_folder(notebooks, mark):
    (notebooks.parent / mark).touch()
    assert resolve(notebooks, "auto").within == "notebooks"
    (notebooks / mark).touch()
    assert resolve(notebooks, "auto").root == notebooks


def test_auto_is_never_a_home_folder_or_above(notebooks, tmp_path):
    (tmp_path / "me/.git").mkdir()
    (tmp_path / ".git").mkdir()
    (tmp_path / "other").mkdir()
    assert resolve(notebooks, "auto").root == notebooks
    assert resolve(tmp_path / "other", "auto").root == tmp_path / "other"


def test_without_a_workdir_the_kernel_works_in_the_current_folder_or_the_root(notebooks, tmp_path, monkeypatch):
    monkeypatch.chdir(notebooks)
    assert resolve(None, "..") == Project(notebooks.parent, notebooks)
    monkeypatch.chdir(tmp_path)
    assert resolve(None, "~/proj") == Project(notebooks.parent, notebooks.parent)


@pytest.mark.parametrize("project", ["~/absent", True])
def test_a_project_must_be_a_folder(notebooks, project):
    with pytest.raises(InvalidRequest, match="must be a folder"):
        resolve(notebooks, project)


@pytest.mark.parametrize("given", [None, ".."])
def test_a_new_kernelspec_finds_the_project_from_anywhere(notebooks, monkeypatch, given):
    (notebooks.parent / ".git").mkdir()
    monkeypatch.chdir(notebooks)
    argv = kernelspec.build("ray", {"project": given})["argv"]
    monkeypatch.chdir("/")
    assert resolve(notebooks, options.parse_launch(argv)["project"]).root == notebooks.parent


def test_the_workdir_must_lie_in_the_project(notebooks):
    with pytest.raises(InvalidRequest, match="does not lie in project"):
        resolve(notebooks.parent, notebooks)
