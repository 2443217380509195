"""The device files through which a sandbox uses its accelerators."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from ...model import Devices

ADVICE = (
    "On a shared node, a sandbox gets whole NVIDIA and AMD GPUs only: not MIG instances, nor other accelerators. "
    'With isolation="node" it gets all of its node\'s.'
)
READABLE = (
    *(
        "/sys/bus/pci",
        "/sys/devices/pci*",
        "/sys/module/nvidia*",
        "/sys/module/amdgpu",
        "/opt/rocm*",
        "/opt/aws/neuron",
    ),
    *(f"/sys/{tree}/{name}" for tree in ("class", "devices/virtual") for name in ("kfd", "drm", "accel", "neuron*")),
)
"""What their drivers' libraries read."""
_SHARED_BY_ALL = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/kfd")
_OF_ANY_ACCELERATOR = """
    nvidia* nvidia-caps/* kfd dri/* dxg mxcd accel* accel/* vfio/* neuron* davinci* devmm_svm hisi_hdc cambricon*
    rbln* rsd* rngd/* tenstorrent/* aries* regulus-npu*
""".split()  # noqa: SIM905


def gpus(root: Path = Path("/")) -> dict[str, str]:
    """Map the ids that Ray may use for each GPU to its device file. As in Ray, AMD's come before NVIDIA's."""
    return _amd_gpus(root) or _nvidia_gpus(root)


def _nvidia_gpus(root: Path) -> dict[str, str]:
    """Map the index and the UUID of each NVIDIA GPU to its device file."""
    devices: dict[str, str] = {}
    for file in sorted((root / "proc/driver/nvidia/gpus").glob("*/information")):
        facts = dict(re.findall(r"^([^:\n]+):\s*(.*)$", file.read_text(), re.MULTILINE))
        if (device := root / f"dev/nvidia{facts.get('Device Minor')}").exists():
            index = str(len(set(devices.values())))
            devices[index] = devices[facts.get("GPU UUID", index)] = str(device)
    return devices


def _amd_gpus(root: Path) -> dict[str, str]:
    """ROCm numbers the GPUs in the order of the driver's topology, and passes over those that it cannot open."""
    devices: list[str] = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*"), key=lambda node: int(node.name)):
        try:
            minor = re.findall(r"^drm_render_minor (\d+)", (node / "properties").read_text(), re.MULTILINE)
        except OSError:  # it is another container's
            continue
        if minor and (device := root / f"dev/dri/renderD{minor[0]}").exists():  # a CPU has the minor 0
            devices.append(str(device))
    return {str(index): device for index, device in enumerate(devices)}


def of_all_accelerators() -> tuple[str, ...]:
    found = (path for pattern in _OF_ANY_ACCELERATOR for path in glob.glob(f"/dev/{pattern}"))
    return tuple(sorted(path for path in found if Path(path).is_char_device()))


def unknown(devices: Devices) -> list[str]:
    """Return the kinds among `devices` that a sandbox on a shared node cannot be given."""
    return sorted(kind for kind, ids in devices.items() if kind != "GPU" or set(ids) - gpus().keys())


def with_shared(files: tuple[str, ...]) -> list[str]:
    """Return a sandbox's own device files, with those that every user of their driver needs."""
    return [*files, *filter(os.path.exists, _SHARED_BY_ALL)] if files else []
