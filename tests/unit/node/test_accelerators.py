"""Accelerators, by Ray's own tables and by mock-ups of their drivers' files."""

import os
from pathlib import Path

import pytest
from ray._private import accelerators as rays
from support import python

from raykernels.cluster.private import accelerators
from raykernels.node.sandbox import device_files

MANAGERS = sorted(rays.get_all_accelerator_managers(), key=lambda manager: manager.__name__)


@pytest.mark.parametrize("manager", MANAGERS, ids=lambda manager: manager.__name__)
def test_a_kernel_gets_the_variable_that_ray_gives_a_worker(manager, monkeypatch):
    monkeypatch.setattr(rays, "get_accelerator_manager_for_resource", lambda kind: manager)
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    before = dict(os.environ)
    variables = accelerators.variables(manager.get_resource_name(), ["1", "3"])
    assert manager.get_resource_name() in accelerators.kinds()
    assert dict(os.environ) == before
    if name := manager.get_visible_accelerator_ids_env_var():
        assert variables[name].replace("npu:", "") == "1,3"
    else:
        assert variables == {}


def test_part_of_a_tpu_host_gets_its_bounds_too():
    assert accelerators.variables("TPU", ["2"])["TPU_CHIPS_PER_HOST_BOUNDS"] == "1,1,1"


def test_amds_gpus_are_counted_as_the_container_sees_them(tmp_path):
    (tmp_path / "dev/dri").mkdir(parents=True)
    for node, minor, is_ours in (("0", 0, False), ("2", 136, True), ("3", 129, False), ("10", 128, True)):
        (folder := tmp_path / "sys/class/kfd/kfd/topology/nodes" / node).mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count 4\ndrm_render_minor {minor}\n")
        if is_ours:
            (tmp_path / f"dev/dri/renderD{minor}").touch()
    found = {name: Path(device).name for name, device in device_files.gpus(tmp_path).items()}
    assert found == {"0": "renderD136", "1": "renderD128"}


def test_what_a_sandbox_cannot_be_given_is_known(monkeypatch):
    monkeypatch.setattr(device_files, "gpus", lambda: {"0": "/dev/nvidia0"})
    assert device_files.unknown({"GPU": ["0"]}) == []
    assert device_files.unknown({"GPU": ["MIG-1234"], "TPU": ["0"]}) == ["GPU", "TPU"]


@pytest.mark.parametrize(
    ("source", "forkable"),
    [
        ("import numpy, pyarrow", True),
        (
            "from ctypes import *; c = CDLL(None); c.pthread_create(byref(c_ulong()), None, c.pause, None)",
            False,
        ),
        (
            "from raykernels.node.inkernel import running; running.GPU_DEVICES = '/dev/zero'; gpu = open('/dev/zero')",
            False,
        ),
    ],
    ids=["threads that allow for a fork", "a native thread", "an open GPU"],
)
def test_a_preload_is_forked_only_if_that_loses_nothing(source, forkable, tmp_path):
    (tmp_path / "library.py").write_text(source)
    code = "from raykernels.node.inkernel import kernel; print(kernel.prepare_template(['library']), kernel._forkable)"
    assert python(code, cwd=tmp_path, env={"OPENBLAS_NUM_THREADS": "2"}).stdout == f"None {forkable}\n"
