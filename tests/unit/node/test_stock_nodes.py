"""Sandboxes and cgroups on the nodes that people have."""

import errno
import json
from pathlib import Path

import pytest
from support import python

from raykernels.config import Sandbox
from raykernels.node import sandbox
from raykernels.node.linux import cgroup_limit
from raykernels.node.protocol import SandboxSpec
from raykernels.node.sandbox import isolation, landlock, view

IN_LANDLOCK = """
import json, os, sys, threading
from pathlib import Path
from raykernels.node import sandbox
from raykernels.node.protocol import SandboxSpec

def works(act):
    try:
        act()
    except OSError:
        return False
    return True

def name_a_thread():
    Path(f"/proc/self/task/{{threading.get_native_id()}}/comm").write_text("cuda0")

def report():
    acts = dict(read=Path("{0}/secret").read_text, empty=lambda: os.truncate("{0}/secret", 0), signal=lambda: os.kill(outside, 0))
    found = [name for name, act in acts.items() if works(act)]
    thread = threading.Thread(target=lambda: found.extend(["name a thread"] * works(name_a_thread)))
    thread.start()
    thread.join()
    print(json.dumps([found, box.info.gaps["processes"]]), flush=True)

outside = os.getpid()
sandbox.landlock.abi = lambda: {1}
box = sandbox.build(SandboxSpec("{0}/scratch", "landlock", file_size=2**20, alone=True), Path("{0}/box"))
os.waitpid(box.fork(report, []), 0)
"""  # noqa: E501


@pytest.mark.skipif(bool(why := landlock.Landlock.problem()), reason=f"{why}")
@pytest.mark.parametrize(("version", "can_signal"), [(4, True), (6, False)])
def test_what_each_landlock_allows_is_what_it_says(tmp_path, version, can_signal):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "secret").write_text("kept")
    allowed, gap = json.loads(python(IN_LANDLOCK.format(tmp_path, version)).stdout)
    assert allowed == ["signal"] * can_signal + ["name a thread"]
    assert ("see and signal" in gap) == can_signal


@pytest.mark.parametrize(
    ("version", "on_single_use_nodes", "levels"),
    [(2, True, "process"), (2, False, "process node"), (4, True, "process node"), (6, True, "process sandbox node")],
)
def test_an_older_landlock_serves_only_a_node_with_one_kernel(monkeypatch, version, on_single_use_nodes, levels):
    monkeypatch.setattr(landlock, "abi", lambda: version)
    monkeypatch.setattr(sandbox, "choose", sandbox.choose.__wrapped__)
    problems = isolation.available(Sandbox(method="landlock", on_single_use_nodes=on_single_use_nodes))
    assert [level for level, problem in problems.items() if not problem] == levels.split()


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ([], "allow user namespaces"),
        (["dev/termination-log"], "`sandbox: bubblewrap`"),
        ([UBUNTU := "proc/sys/kernel/apparmor_restrict_unprivileged_userns"], "deploy/apparmor"),
        ([UBUNTU, "dev/termination-log"], "`sandbox: bubblewrap-apparmor`"),
    ],
)
def test_the_advice_suits_the_node(tmp_path, files, advice):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("1\n")
    assert advice in sandbox.advice(tmp_path)


def test_a_variable_that_names_dev_null_is_not_mounted(monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    assert Path("/dev/null") not in view.readable(SandboxSpec("/scratch"))


@pytest.mark.parametrize(("name", "arranged"), [("container", True), ("ray.service", False)])
def test_under_cgroup_v2_the_node_moves_to_a_leaf_unless_systemd_manages_it(tmp_path, monkeypatch, name, arranged):
    (folder := tmp_path / name).mkdir()
    files = {"procs": "11 12", "controllers": "cpu memory", "subtree_control": "", "type": "domain"}
    for file, text in files.items():
        (folder / f"cgroup.{file}").write_text(text)
    moved = []

    def as_linux_does(path, text):
        """A process is in one cgroup, and a cgroup that has processes passes no controller down."""
        left = set((folder / "cgroup.procs").read_text().split()) - {text}
        if path == folder / cgroup_limit.LEAF / "cgroup.procs":
            forked = {"13"} if text == "12" else set()
            moved.append(text)
            (folder / "cgroup.procs").write_bytes(" ".join(left | forked).encode())
        elif left:
            raise OSError(errno.EBUSY, "busy")
        else:
            path.write_bytes(text.lstrip("+").encode())

    monkeypatch.setattr(Path, "write_text", as_linux_does)
    assert cgroup_limit._passes_down(folder, "memory") == arranged
    assert sorted(moved) == ["11", "12", "13"] * arranged
    assert (folder / "cgroup.subtree_control").read_text() == "memory" * arranged
