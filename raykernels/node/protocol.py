"""What a kernel actor, a nanny and a kernel say to each other: lines of JSON on Unix sockets."""

from __future__ import annotations

import socket
from typing import Any

import msgspec
from msgspec import Struct

from ..model import SandboxInfo
from ..wire.packages import Frozen, Layers, PackageSpec

ACTOR_SOCKET = "actor"
"""The socket, in a kernel's folder, on which its supervisor answers code that runs in the kernel."""
SANDBOXED = "-sandboxed"
"""The suffix of a template's second socket, on which a SandboxSpec is sent before the Claim."""
KEEP_SANDBOX_OPEN = "trap '' HUP INT TERM; echo; read _"
"""The script of the shell that bubblewrap runs. Its namespaces last until that shell's input ends."""
CHECKPOINTS_VARIABLE = "RAYKERNELS_CHECKPOINTS"
"""The variable of a claim that holds the folder for automatic checkpoints, if they are turned on."""
FIRST_CHECKPOINT_VARIABLE = "RAYKERNELS_FIRST_CHECKPOINT"
"""The variable that holds the `time.time()` before which no automatic checkpoint is written, unless one is needed."""
GRANT_VARIABLE = "RAYKERNELS_GRANT"
"""The variable that holds, as JSON, the resources and limits within which a private Ray must stay."""
SHM_VARIABLE = "RAYKERNELS_SHM"
"""The variable that holds the folder for a private Ray's object store, if that is not /dev/shm."""
PRIVATE_RAY_HOOK = "raykernels.node.inkernel.private_ray.hook"
REQUEST = "raykernels_request"
REPLY = "raykernels_reply"
"""The shell message that the agent in a kernel answers, and its answer."""
LIST_PACKAGES = "raykernels_list_packages_request"
FREEZE_PACKAGES = "raykernels_freeze_packages_request"
"""These two are shell messages, which the kernel answers."""


class Recipe(Struct, frozen=True, tag="Recipe", rename={"prewarm_count": "blanks"}):
    """Tells a fork server where to listen, what to import, and how many prewarmed kernels to keep."""

    socket: str
    preload: tuple[str, ...] = ()
    prewarm_count: int = 2


class SandboxSpec(Struct, frozen=True, tag="Walls"):
    """The description of a sandbox. A kernel that was prewarmed for one spec serves any request with an equal spec."""

    scratch: str
    method: str = "auto"
    network: str = "outbound"
    block: tuple[str, ...] = ()
    readable: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    """Paths that the sandbox does not see, even inside a folder that it does see."""
    gpus: tuple[str, ...] = ()
    """The device files of the kernel's accelerators."""
    ray: bool = False
    shm: int = 0
    processes: int = 0
    file_size: int = 0
    inodes: tuple[int, ...] = ()
    """The inodes of the scratch and the mounts. If one of those folders is made anew, the spec no longer matches."""
    alone: bool = False
    """Whether the kernel has the node to itself."""


class Limits(Struct, frozen=True, tag="Ceiling"):
    """The limits that a nanny sets on its kernel's cgroups. Zero means no limit."""

    limit: int = 0
    margin: int = 0
    """How many bytes above the memory limit the cgroup kills the kernel."""
    frees_shared: bool = True
    """Whether shared memory is allowed on top of the limit and the margin."""
    processes: int = 0
    cpus: float = 0
    yields: bool = False
    """Whether the kernel has used more than its `cpus`, and so gets only the cores that nobody else wants."""


class Peek(Struct, frozen=True, tag="Peek"):
    """Asks a nanny for its prewarmed kernel's Ready before the Claim, so that the actor can connect early."""


class OneMore(Struct, frozen=True, tag="OneMore"):
    """Asks a template for a further prewarmed kernel, soon to be taken."""


class Claim(Struct, frozen=True, tag="Claim"):
    """Assigns a prewarmed kernel to a user, and gives it its folders and variables."""

    scratch: str
    cwd: str
    """The working directory. If empty, it is the runtime_env's working_dir, or else the scratch folder."""
    ours: dict[str, str]
    """The variables that raykernels sets."""
    theirs: dict[str, str]
    """The user's variables, which override `ours`."""
    kernel_name: str | None = None
    moved: bool = False
    kernel_id: str = ""
    connection_name: str = ""
    """The name of the connection file, in which tools look for the id that Jupyter gave the kernel."""
    arguments: tuple[str, ...] = ()
    """Further arguments for the kernel's command line."""
    preload: tuple[str, ...] = ()
    """Modules to import at the claim, since the template lacks the packages that they may be in."""
    packages: PackageSpec | None = None
    frozen: Frozen | None = None
    """The packages that the kernel had before it restarted, or before it left another actor."""
    arriving: bool = False
    """Whether it comes from another actor, and must have all that `frozen` lists."""
    wheels: str = ""
    """The path of an archive with the wheels of what `%pip` had installed."""
    replaced: Layers | None = None
    """The layers that the kernel had, if it is restarting with other packages."""


class Ready(Struct, frozen=True, tag="Ready", rename={"nanny": "keeper"}):
    pid: int = 0
    nanny: int = 0
    folder: str = ""
    """The folder for the kernel's sockets. The kernel can write there."""
    home: str = ""
    """The nanny's folder, which contains `folder` and the kernel's temporary files."""
    cwd: str = ""
    connection: dict[str, Any] = {}
    interrupt_by_message: bool = False
    sandbox: SandboxInfo | None = None
    dialer: str = ""
    """The path of a Unix socket that hands out sockets in the kernel's network namespace, if it has its own."""
    layers: Layers = Layers()
    missing: dict[str, str] = {}
    """The versions that `%pip` had installed before the kernel arrived, and that could not be installed here."""


class Progress(Struct, frozen=True, tag="Progress"):
    """A line for the user about the packages that are being installed. Any number may come before Ready."""

    text: str
    warning: bool = False
    """Whether it still matters once the kernel has started."""


class Unfit(Struct, frozen=True, tag="Unfit"):
    """The prewarmed kernel cannot serve this claim, which needs a newly started interpreter."""


class Failed(Struct, frozen=True, tag="Failed"):
    reason: str
    unavailable: bool = False
    """Whether the cause is that the sandbox could not be made."""
    needs_wheels: bool = False
    """Whether the claim would succeed with `wheels`."""


class Interrupt(Struct, frozen=True, tag="Interrupt"):
    pass


class Exited(Struct, frozen=True, tag="Exited"):
    code: int
    last_words: str
    used: int = 0
    limit: int = 0
    """The memory limit, if the kernel's cgroup killed it. `used` is then the bytes that it had in use."""


Line = Recipe | OneMore | SandboxSpec | Limits | Peek | Claim | Ready | Progress | Unfit | Failed | Interrupt | Exited
parse = msgspec.json.Decoder(Line).decode


def line(message: Line) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def send(connection: socket.socket, message: Line) -> None:
    connection.sendall(line(message))


def receive(connection: socket.socket) -> Line | None:
    """Block until one line has come, and return it without reading further. Return None if the peer has closed."""
    data = b""
    try:
        while not data.endswith(b"\n"):
            peeked = connection.recv(65536, socket.MSG_PEEK)
            if not peeked:
                return None
            data += connection.recv(peeked.find(b"\n") + 1 or len(peeked))
    except ConnectionError:
        return None
    return parse(data)
