"""Building a kernel's layers with the real uv, freezing them, and letting them expire. Two scratches are two nodes."""

import concurrent.futures
import importlib.metadata
import os
import socket
import subprocess
import sys
import tempfile
import time

import pytest
from support import python
from wheels import lock, publish, pyproject, serving, wheel

from raykernels.errors import InvalidRequest
from raykernels.node import protocol
from raykernels.node.inkernel import packages
from raykernels.packages import installed, installer, layers, reading, store
from raykernels.sync.project import Project
from raykernels.wire.packages import PackageSpec

RAY = importlib.metadata.version("ray")


class Site:
    """A project, an index, and what was said while building."""

    def __init__(self, folder):
        self.folder = folder
        self.index = folder / "index"
        self.project = folder / "project"
        self.project.mkdir()
        self.environ = {"PIP_CONFIG_FILE": os.devnull, "UV_CACHE_DIR": str(folder / "cache"), "PATH": os.defpath}
        self.said = []

    def say(self, text, warning=False):
        self.said.append(text)

    def overlay(self, given, node="a", frozen=None, archive=None, kernel="k", **environ):
        project = Project(self.project, self.project)
        spec = given and reading.read(reading.check(given), project, {**self.environ, **environ}).spec
        builder = layers.Builder(self.folder / node, spec, self.environ, self.say, archive)
        return builder.overlay(kernel, frozen, arriving=frozen is not None)

    def install(self, overlay, file):
        """As `%pip install` would, but quicker."""
        run(overlay, "uv", "pip", "install", "--no-index", "--no-cache", f"--python={overlay.python}", file)

    def move(self, overlay, given=None, node="b"):
        with (archive := self.folder / "archive").open("wb") as file:
            layers.write_wheels(overlay, file)
        return self.overlay(given, node, layers.freeze(overlay), archive)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    with serving(site.index) as address:
        site.environ["UV_DEFAULT_INDEX"] = f"http://{address}"
        yield site


def run(overlay, program, *arguments):
    return subprocess.run(
        [overlay.root / "bin" / program, *arguments], check=True, capture_output=True, text=True
    ).stdout


def built(overlay):
    return installed.versions(overlay.sites[1:])


def test_only_what_the_node_lacks_is_installed_and_only_once(site):
    publish(site.index, "alpha", requires=["beta", "numpy", "ray"])
    publish(site.index, "beta")
    overlay = site.overlay(["alpha"])
    assert built(overlay) == {"alpha": "1.0", "beta": "1.0"}
    assert run(overlay, "alpha") == "1.0\n"
    assert site.said[0].startswith("Installing alpha on ")
    site.said.clear()
    assert site.overlay(["alpha"]) == overlay
    assert site.said == []


def test_a_newer_version_hides_the_nodes_and_leaves_it_whole(site):
    publish(site.index, "tqdm", "999")
    assert run(site.overlay(["tqdm>=999"]), "python", "-c", "import tqdm; print(tqdm.VERSION)") == "999\n"
    assert python("import tqdm; print(tqdm.__version__)").stdout.strip() == importlib.metadata.version("tqdm")


def test_kernels_that_start_together_build_once(site):
    publish(site.index, "alpha")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        overlays = set(threads.map(site.overlay, [["alpha"]] * 3))
    assert len(overlays) == 1
    assert sum(line.startswith("Installing") for line in site.said) == 1


def test_a_failure_quotes_the_resolver_and_is_not_remembered(site):
    publish(site.index, "alpha", requires=["absent"])
    with pytest.raises(InvalidRequest, match=r"(?s)Could not install alpha. uv says:.*absent was not found"):
        site.overlay(["alpha"])
    publish(site.index, "absent")
    assert "absent" in built(site.overlay(["alpha"]))


@pytest.mark.parametrize("kind", ["list", "pyproject", "lock"])
def test_the_nodes_ray_is_kept(site, kind):
    publish(site.index, "ray", "1.0")
    given = ["ray==1.0"] if kind == "list" else pyproject(site.project, ["ray==1.0"])
    if kind == "lock":
        given = lock(site.project, f"--default-index={site.environ['UV_DEFAULT_INDEX']}", f"--python={sys.executable}")
    assert built(site.overlay(given)) == {}
    site.said.clear()
    site.overlay(given)
    assert site.said[0].startswith(f"Ray stays at {RAY}")


@pytest.mark.parametrize("kind", ["list", "dev group", "lock"])
def test_the_nodes_raykernels_is_kept(site, kind):
    publish(site.index, "raykernels", "999")
    publish(site.index, "alpha")
    given = ["alpha", "raykernels==999"]
    if kind != "list":
        given = pyproject(site.project, ["alpha"], "[dependency-groups]\ndev = ['raykernels==999']")
    if kind == "lock":
        given = lock(site.project, f"--default-index={site.environ['UV_DEFAULT_INDEX']}", f"--python={sys.executable}")
    assert built(site.overlay(given)) == {"alpha": "1.0"}
    assert site.said[-1].startswith("raykernels stays at ")


def test_a_package_that_needs_another_ray_is_refused(site):
    publish(site.index, "alpha", requires=["ray<2"])
    with pytest.raises(InvalidRequest, match=r"alpha.* ray<2"):
        site.overlay(["alpha"])


def test_a_lock_files_versions_are_exact_and_its_local_wheels_are_sent(site):
    publish(site.index, "alpha", requires=["tqdm"])
    publish(site.index, "tqdm", "0.1")
    local = wheel(site.folder / "dist", "local")
    sources = f"[tool.uv]\npackage = true\nsources.local.path = '../dist/{local.name}'"
    pyproject(site.project, ["alpha", "local"], sources)
    lock(site.project, f"--default-index={site.environ['UV_DEFAULT_INDEX']}", f"--python={sys.executable}")
    publish(site.index, "alpha", "2.0")
    assert built(site.overlay("auto")) == {"alpha": "1.0", "local": "1.0", "tqdm": "0.1"}


def test_a_pyproject_gives_its_dev_group_and_its_sources(site):
    publish(site.index, "alpha")
    publish(site.index, "gamma")
    publish(site.folder / "special", "beta", "7")
    pyproject(site.project / "inner", ["gamma"])
    more = """
        [dependency-groups]
        dev = ["alpha"]
        [tool.uv]
        sources = { beta = { index = "special" }, inner = { path = "inner" } }
        [[tool.uv.index]]
        name = "special"
        explicit = true
    """
    with serving(site.folder / "special") as address:
        pyproject(site.project, ["beta", "inner"], f"{more}url = 'http://{address}'")
        assert built(site.overlay("auto")) == {"alpha": "1.0", "beta": "7", "gamma": "1.0"}


def test_local_wheels_and_folders_of_them_are_sent(site):
    wheel(site.project / "vendored", "beta")
    alpha = wheel(site.project / "my dist", "alpha", requires=["beta"])
    (site.project / "requirements.txt").write_text(f"--no-index\n-f vendored\n./my dist/{alpha.name}")
    assert built(site.overlay("auto")) == {"alpha": "1.0", "beta": "1.0"}


@pytest.mark.parametrize("way", ["url", "netrc", "variables"])
def test_credentials_reach_the_index_and_no_file(site, way):
    publish(site.folder / "private", "alpha")
    (netrc := site.project / "netrc").write_text("machine 127.0.0.1 login me password hunter2")
    with serving(site.folder / "private", "me:hunter2") as address:
        environ = {
            "url": {"UV_INDEX": f"http://me:hunter2@{address}"},
            "netrc": {"UV_INDEX": f"http://{address}", "NETRC": str(netrc)},
            "variables": {
                "UV_INDEX": f"x=http://{address}",
                "UV_INDEX_X_USERNAME": "me",
                "UV_INDEX_X_PASSWORD": "hunter2",
            },
        }
        assert built(site.overlay(["alpha"], **environ[way])) == {"alpha": "1.0"}
    files = [file for file in (site.folder / "a").rglob("*") if file.is_file() and not file.is_symlink()]
    assert not [file for file in files if b"hunter2" in file.read_bytes()]


def test_a_password_in_a_lock_file_is_not_recorded_for_ray(site):
    file = wheel(site.folder / "private", "alpha")
    with serving(site.folder / "private", "me:hunter2") as address:
        pyproject(site.project, [f"alpha @ http://me:hunter2@{address}/{file.name}?token=hunter2"])
        assert "hunter2" in lock(site.project, "--no-cache", f"--python={sys.executable}").read_text()
        overlay = site.overlay("auto")
    build = layers.build_of(overlay.built)
    assert "hunter2" not in repr(build)
    with (archive := site.folder / "archive").open("wb") as wheels:
        layers.write_wheels(overlay, wheels, [layers.BUILT])
    of_worker = layers.Builder(site.folder / "b", build.spec, site.environ, site.say, archive)
    assert installed.versions([of_worker.built(layers.freeze(overlay)) / installed.SITE]) == {"alpha": "1.0"}


def test_a_restart_with_other_packages_names_what_pip_had_installed(site, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    publish(site.index, "alpha")
    overlay = site.overlay(["alpha"])
    site.install(overlay, wheel(site.project, "mine"))
    claim = protocol.Claim(str(site.folder / "a"), "", {}, {}, replaced=layers.names_of(overlay))
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            packages.prepare(claim, theirs, site.folder)
        assert "lacks what %pip had installed: mine 1.0." in protocol.receive(ours).text


def test_a_builds_temporary_files_are_in_the_kernels_folder(site, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    (site.folder / "tmp").mkdir()
    used = []
    monkeypatch.setattr(installer.Installer, "_run", lambda self, arguments, folder, **more: used.append(folder))
    claim = protocol.Claim(str(site.folder / "a"), "", {}, {}, packages=PackageSpec("alpha", ("alpha",)))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        packages.prepare(claim, theirs, site.folder)
    assert [folder.parent for folder in used] == [site.folder / "tmp"]


def test_another_node_builds_the_same_versions(site):
    publish(site.index, "alpha")
    overlay = site.overlay(["alpha"])
    publish(site.index, "alpha", "2.0")
    assert built(site.overlay(["alpha"], "b", UV_NO_CACHE="1")) == {"alpha": "2.0"}
    assert built(site.move(overlay, ["alpha"])) == {"alpha": "1.0"}


def test_what_pip_installed_moves_with_its_programs_and_data_and_needs_no_index(site):
    overlay = site.overlay(None)
    files = {"mine-1.0.data/data/share/mine/table": "rows", "mine-1.0.data/scripts/tool": "#!python\nimport mine"}
    site.install(overlay, wheel(site.project, "mine", files=files))
    moved = site.move(overlay)
    assert run(moved, "mine") == "1.0\n"
    assert run(moved, "tool") == ""
    assert (moved.root / "share/mine/table").read_text() == "rows"
    assert layers.freeze(moved).added == layers.freeze(overlay).added


def test_a_large_package_comes_from_the_index_at_the_same_version(site, monkeypatch):
    monkeypatch.setattr(layers, "MAX_CARRIED", 0)
    overlay = site.overlay(None)
    site.install(overlay, publish(site.index, "large"))
    publish(site.index, "large", "2.0")
    assert run(site.move(overlay), "large") == "1.0\n"


def test_an_arriving_kernel_does_not_change_the_packages_of_those_already_there(site):
    here, there = site.overlay(None), site.overlay(None, "b")
    site.install(here, wheel(site.project, "mine"))
    site.install(there, wheel(site.project, "mine", "2.0"))
    assert run(site.move(here), "mine") == "1.0\n"
    assert run(there, "mine") == "2.0\n"
    assert site.move(here, node="a") == here


def test_one_kernels_pip_does_not_change_the_next_ones_packages(site):
    publish(site.index, "alpha")
    site.install(site.overlay(["alpha==1.0"]), wheel(site.project, "alpha", "2.0"))
    assert run(site.overlay(["alpha==1.0"], kernel="next"), "alpha") == "1.0\n"


def test_installing_over_a_linked_file_leaves_the_layer_below_whole(site):
    publish(site.index, "alpha", files={"alpha-1.0.data/data/share/alpha/table": "old"})
    overlay = site.overlay(["alpha"])
    assert (overlay.root / "share/alpha/table").read_text() == "old"
    newer = wheel(site.project, "alpha", "2.0", files={"alpha-2.0.data/data/share/alpha/table": "new"})
    run(overlay, "pip", "install", "--no-index", newer)
    assert (overlay.root / "share/alpha/table").read_text() == "new"
    assert (overlay.built / "share/alpha/table").read_text() == "old"


def test_unused_environments_expire_and_no_link_is_followed(tmp_path):
    def age(entry, days):
        entry.mkdir(parents=True, exist_ok=True)
        (entry / "in-use").touch()
        os.utime(entry / "in-use", (0, time.time() - days * 86400))

    root, outside = tmp_path / "scratch", tmp_path / "outside"
    for scratch in (root / "ann", root / ".sandboxed/bob"):
        age(scratch / store.ENTRIES / "old", 15)
        age(scratch / store.ENTRIES / "recent", 13)
        age(store.hold(scratch, "held"), 15)
    age(outside / "built/old", 15)
    (root / ".sandboxed/bob" / store.ENTRIES / "link").symlink_to(outside / "built/old")
    (root / ".sandboxed/eve").mkdir()
    (root / ".sandboxed/eve/.packages").symlink_to(outside)
    store.expire(root)
    assert sorted(os.listdir(root / "ann" / store.ENTRIES)) == ["held", "recent"]
    assert sorted(os.listdir(root / ".sandboxed/bob" / store.ENTRIES)) == ["held", "link", "recent"]
    assert (outside / "built/old/in-use").exists()
