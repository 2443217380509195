"""Turns the doctor's measurements into verdicts, and into advice that says what to change and to what."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..units import format_size

if TYPE_CHECKING:
    from ..config import Config
    from ..wire.health import NodeHealth, NodeShm, Platform, Verdict, Versions

    Finding = tuple[Verdict, str]

MiB, GiB = 2**20, 2**30

# Ray's own rules: the store it would choose, and how full a store gets before it spills.
STORE_SHARE = 0.3
LARGEST_DEFAULT_STORE = 200 * 10**9
SPILL_THRESHOLD = 0.8

PROBE_ROUNDS = 3
LOW_SCRATCH = GiB

_MEMORY_FILESYSTEMS = {"tmpfs", "ramfs", "hugetlbfs", "devtmpfs"}
_NETWORK_FILESYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "9p", "afs", "ceph", "glusterfs", "lustre", "gpfs", "beegfs", "panfs", "wekafs"),
    *("sshfs", "s3fs", "gcsfuse", "juicefs", "rclone", "ceph-fuse"),
}


def in_memory(filesystem: str) -> bool:
    return filesystem in _MEMORY_FILESYSTEMS


def shared_filesystem(filesystem: str) -> bool:
    """Return whether several nodes can mount this kind of filesystem at once."""
    return filesystem.removeprefix("fuse.") in _NETWORK_FILESYSTEMS


def on_network(filesystem: str, source: str) -> bool:
    return shared_filesystem(filesystem) or source.startswith(("/dev/rbd", "/dev/nbd"))


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=("ok", "warn", "fail").index, default="ok")


def probe_size(node: NodeShm) -> int:
    """The size of each object that the speed probe may put: 0 if even a small one could push something out."""
    # What was ever written is an upper bound on what is in use.
    used = node.touched if node.used is None else node.used
    # Ray counts objects that fell back to disk toward its threshold, so such a store is past it.
    if node.capacity is None or used is None or node.fallback:
        return 0
    room = node.capacity * SPILL_THRESHOLD - used
    if node.filesystem_free is not None:
        room = min(room, node.filesystem_free)
    # Ray frees in the background, so all rounds must fit together; half the room is left to whoever else is putting.
    return max(0, min(8, int(room / 2 / PROBE_ROUNDS / MiB))) * MiB


def shm_wanted(node: NodeShm) -> int:
    """A round size for /dev/shm that holds the store, and the one Ray would choose, beside what else is in there."""
    wanted = 1.1 * max(node.capacity or 0, _default_store(node)) + _others_in_shm(node)
    step = GiB if wanted > GiB else 64 * MiB
    return max(1, math.ceil(wanted / step)) * step


def judge_store(node: NodeShm) -> Finding:
    findings = list(_store_findings(node))
    return worst(verdict for verdict, _ in findings), "\n".join(text for _, text in findings)


def _store_findings(node: NodeShm) -> Iterator[Finding]:
    capacity = node.capacity or 0
    if node.placement == "disk":
        yield "fail", on_disk(node)
    elif node.filesystem_free is not None and node.filesystem_free < capacity - (node.touched or 0):
        fix = _enlarge_shm(node) if _in_shm(node) else f"Enlarge {_folder(node)}, or lower `--object-store-memory`."
        yield (
            "warn",
            f"The store may grow by {format_size(capacity - (node.touched or 0))}, but {_folder(node)} has "
            f"{format_size(node.filesystem_free)} free. Past that, Ray's processes die of SIGBUS. {fix}",
        )
    elif node.shm_size is not None and node.shm_size < _default_store(node):
        yield (
            "warn",
            f"/dev/shm is {format_size(node.shm_size)}, under 30% of the {format_size(node.memory_limit or 0)} of "
            f"memory. This store fits, but one of Ray's usual size would not. {_enlarge_shm(node)}",
        )

    if overflow := node.fallback + node.spilled:
        parts = {"spilled to disk": node.spilled, "in use straight from disk": node.fallback}
        amounts = " and ".join(f"{format_size(size)} {what}" for what, size in parts.items() if size)
        larger = math.ceil((capacity + overflow) / SPILL_THRESHOLD / (64 * MiB)) * 64 * MiB
        fix = f"start Ray with `--object-store-memory={larger}` ({format_size(larger)})"
        if node.memory_limit and larger > node.memory_limit / 2:
            fix = f"use nodes with {format_size(larger / STORE_SHARE)} of memory"
        elif node.shm_size is not None and larger > node.shm_size:
            fix += " and a /dev/shm above that"
        yield (
            "warn",
            f"The {format_size(capacity)} store overflows, with {amounts}, and those objects move at disk speed. "
            f"Drop the references you no longer need (`ray memory` lists them), or {fix}.",
        )

    if node.memory_limit and node.ray_memory and max(node.ray_memory, capacity) > 1.05 * node.memory_limit:
        store = int(node.memory_limit * STORE_SHARE)
        yield (
            "warn",
            f"Ray offers {format_size(node.ray_memory)} of memory and a {format_size(capacity)} store, but a cgroup "
            f"holds it to {format_size(node.memory_limit)}: work that Ray admits can be killed for memory. Start Ray "
            f"with `--memory={int(node.memory_limit * 0.6)} --object-store-memory={store}`.",
        )


def on_disk(node: NodeShm) -> str:
    """Describe an object store that is not in memory: its size, the consequence and the fix."""
    capacity = node.capacity or 0
    if node.shm_size is None or node.shm_free is None:
        cause, fix = "Ray found no room in /dev/shm", _enlarge_shm(node)
    elif node.shm_size < capacity:
        cause, fix = f"/dev/shm is only {format_size(node.shm_size)}", _enlarge_shm(node)
    elif node.shm_free < capacity:
        cause = f"/dev/shm has only {format_size(node.shm_free)} free of {format_size(node.shm_size)}"
        fix = f"{_enlarge_shm(node)} Deleting {format_size(capacity - node.shm_free)} from /dev/shm would do instead."
    else:
        cause = "Ray was told to put it there, or /dev/shm was full when Ray started"
        fix = f"/dev/shm has {format_size(node.shm_free)} free: start Ray on this node without `--plasma-directory`."
    disk = "a network disk" if node.network else "disk"
    return (
        f"Ray's {format_size(capacity)} object store is on {disk} ({_folder(node)}, {node.filesystem}) because "
        f"{cause}. Large objects get written to that disk, so `ray.put`, task results and Ray Data are slow. {fix}"
    )


def _enlarge_shm(node: NodeShm) -> str:
    wanted = shm_wanted(node)
    number, unit = (wanted // GiB, "G") if wanted % GiB == 0 else (wanted // MiB, "M")
    docker, volume = f"{number}{unit.lower()}", f"emptyDir: {{medium: Memory, sizeLimit: {number}{unit}i}}"
    fixes: dict[Platform, str] = {
        "docker": f"Start the container with `--shm-size={docker}` (in Compose, `shm_size: {docker}`).",
        "kubernetes": f"Give the pod a volume with `{volume}`, mounted at /dev/shm.",
        "jupyterhub": (
            f"In the chart's values, under `singleuser.storage`, set `extraVolumes: [{{name: shm, {volume}}}]` "
            "and `extraVolumeMounts: [{name: shm, mountPath: /dev/shm}]`."
        ),
        "ecs": f'In the ECS task definition, set `"linuxParameters": {{"sharedMemorySize": {wanted // MiB}}}`.',
        "fargate": (
            "Fargate does not take `sharedMemorySize`: run the task on EC2, with "
            f'`"linuxParameters": {{"sharedMemorySize": {wanted // MiB}}}`.'
        ),
        "host": (
            f"Run `mount -o remount,size={number}{unit} /dev/shm` as root (and put that size in /etc/fstab), "
            "then restart Ray on the node."
        ),
    }
    return fixes[node.platform]


def _default_store(node: NodeShm) -> int:
    return min(int((node.memory_limit or 0) * STORE_SHARE), LARGEST_DEFAULT_STORE)


def _folder(node: NodeShm) -> str:
    return (node.path or "").rpartition("/")[0]


def _in_shm(node: NodeShm) -> bool:
    return (node.path or "").startswith("/dev/shm/")


def _others_in_shm(node: NodeShm) -> int:
    ours = (node.touched or 0) if _in_shm(node) else 0
    return max(0, (node.shm_size or 0) - (node.shm_free or 0) - ours)


def judge_answers(nodes: Sequence[NodeHealth], total: int) -> Finding:
    if len(nodes) < total:
        return "fail", f"{len(nodes)} of {total} answered. The checks below leave out the others; Advice says why."
    return "ok", f"{total} of {total} answered."


def judge_stores(nodes: Sequence[NodeShm]) -> Finding:
    verdict = worst(node.verdict for node in nodes)
    if verdict == "ok":
        return "ok", "Every object store is in memory."
    return verdict, f"See Advice for {_some([node.label for node in nodes if node.verdict != 'ok'])}."


def judge_versions(nodes: Sequence[NodeHealth], client: Versions | None) -> Finding:
    kinds = _grouped((_describe(node.versions), node.label) for node in nodes)
    if len(kinds) > 1:
        # Pickles and the link survive a different patch of Python.
        serious = len({(_minor(node.versions.python), node.versions.ray, node.versions.raykernels) for node in nodes})
        differences = "; ".join(f"{kind} on {_some(labels)}" for kind, labels in kinds.items())
        return "fail" if serious > 1 else "warn", f"The nodes differ: {differences}. Give them one image."
    theirs = nodes[0].versions
    verdict: Verdict = "ok"
    text = f"{_describe(theirs)} on every node."
    if client and client.raykernels != theirs.raykernels:
        verdict = "warn"
        text += f" This machine has raykernels {client.raykernels}: run `raykernels up` with the newer of the two."
    if client and _minor(client.python) != _minor(theirs.python):
        verdict = "warn"
        text += (
            f" This machine has Python {client.python}: cells and data work, but to push or pull functions and "
            f"classes, use Python {_minor(theirs.python)} here."
        )
    return verdict, text


def judge_relay(nodes: Sequence[NodeHealth], address: str | None) -> Finding:
    if address is None:
        return "warn", "It has not said where it listens, so the nodes did not try it. Run `raykernels up`."
    if problems := _grouped((node.relay_problem, node.label) for node in nodes):
        cut_off = "; ".join(f"{_some(labels)} ({problem})" for problem, labels in problems.items())
        return "fail", (
            f"{address} cannot be reached from {cut_off}, so no kernel can start there. "
            f"Let the nodes open TCP port {address.rpartition(':')[2]} on the head."
        )
    return "ok", f"Every node reaches {address}."


def judge_scratch(nodes: Sequence[NodeHealth], autoscaling: bool) -> Finding:
    findings: list[Finding] = []
    move = "Point `scratch_dir` in the config at"
    for problem, labels in _grouped(
        (node.scratch.problem and f"{node.scratch.path} cannot be written ({node.scratch.problem})", node.label)
        for node in nodes
    ).items():
        findings.append(("fail", f"{problem} on {_some(labels)}. {move} a folder that Ray's user can write."))
    usable = sorted((node for node in nodes if not node.scratch.problem), key=lambda node: node.scratch.free or 0)
    if usable:
        least = usable[0].scratch
        room = f"{least.path} has {format_size(least.free or 0)} free"
        if (least.free or 0) < LOW_SCRATCH:
            findings.append(("warn", f"{room} on {usable[0].label}. Clear it, or set `scratch_dir` to a larger disk."))
        else:
            findings.append(
                ("ok", f"{room}{' or more on each node' if nodes[1:] and len(usable) == len(nodes) else ''}.")
            )
    if labels := [node.label for node in usable if node.scratch.in_memory]:
        findings.append(("warn", f"It is in memory on {_some(labels)}, so files use up RAM. {move} a disk."))
    if autoscaling and not all(shared_filesystem(node.scratch.filesystem or "") for node in usable):
        findings.append(
            (
                "warn",
                "Scratch is per node, and this cluster's nodes come and go: files left there and what `%pip` "
                f"installed go with the node. {move} shared storage.",
            )
        )
    return worst(verdict for verdict, _ in findings), " ".join(text for _, text in findings)


def judge_isolation(nodes: Sequence[NodeHealth], default: str, config: Config | None = None) -> Finding:
    verdict: Verdict = "ok"
    parts = []
    for level in dict.fromkeys([default, *(level for node in nodes for level in node.isolation)]):
        reasons = _grouped((node.isolation.get(level, "unknown there"), node.label) for node in nodes)
        unable = sum(map(len, reasons.values()))
        if not unable:
            parts.append(f"{level}: every node.")
        elif unable == len(nodes):
            parts.append(f"{level}: no node ({'; '.join(reason.rstrip('.') for reason in reasons)}).")
        else:
            places = "; ".join(f"{_some(labels)}: {reason.rstrip('.')}" for reason, labels in reasons.items())
            parts.append(f"{level}: {len(nodes) - unable} of {len(nodes)} nodes (not {places}).")
        if level == default and unable:
            # A single-use node may exist only while its kernel does.
            verdict = "fail" if unable == len(nodes) and level != "node" else "warn"
    if verdict != "ok":
        parts.append(f"The default is {default}: prepare the nodes for it, or change `isolation` in the config.")
    if config and (cautions := list(_isolation_cautions(nodes, config))):
        verdict = worst([verdict, "warn"])
        parts += cautions
    sandboxes = [(node.sandbox, node.label) for node in nodes if node.sandbox]
    told = ((f"{box.method}: {'; '.join(box.gaps.values()) or 'every promise holds'}", at) for box, at in sandboxes)
    parts += [f"On {_some(labels)} a sandbox is by {text}." for text, labels in _grouped(told).items()]
    if verdict == "ok" and default != "process" and any(box.gaps for box, _ in sandboxes):
        verdict = "warn"
    return verdict, " ".join(parts)


def _isolation_cautions(nodes: Sequence[NodeHealth], config: Config) -> Iterator[str]:
    """Yield who would get no kernel, or no sandbox, although they do not rely on the default isolation."""
    for level, where in (("sandbox", "On"), ("node", "On a single-use node like")):
        users = [f"the profile {name}" for name, profile in config.profiles.items() if profile.isolation == level]
        users += ["a user with a credential"] * (config.users.isolation == level)
        if users and (unable := [node.label for node in nodes if node.isolation.get(level)]):
            yield f"{where} {_some(unable)} no kernel starts for {' or '.join(users)}."
    if not config.sandbox.on_single_use_nodes:
        yield "A kernel on a single-use node has no sandbox, so it can read Ray's token and control the cluster."


def list_warnings(nodes: Sequence[NodeHealth]) -> str:
    warnings = _grouped((warning, node.label) for node in nodes for warning in node.warnings)
    return " ".join(f"{_some(labels)}: {warning}" for warning, labels in warnings.items())


def _describe(versions: Versions) -> str:
    return f"Python {versions.python}, Ray {versions.ray}, raykernels {versions.raykernels}"


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _grouped(pairs: Iterable[tuple[str | None, str]]) -> dict[str, list[str]]:
    """Group the nodes by what is to be said of them. A node with nothing to say is left out."""
    groups: dict[str, list[str]] = {}
    for text, label in pairs:
        if text:
            groups.setdefault(text, []).append(label)
    return groups


def _some(labels: Sequence[str]) -> str:
    return ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if labels[3:] else "")
