"""What a client may ask of the service, and of one kernel."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from ..model import KernelInfo, Report, Request, Resources, State
from .calls import Op
from .checkpoints import RestoreCheckpoint
from .packages import Installed, PackageSpec

# Asked of the relay, which answers or passes them to the controller.


class Owner(Struct, frozen=True):
    client: str
    label: str


class Connected(Struct, frozen=True, rename={"stream": "circuit"}):
    info: KernelInfo
    actor: str | None = None
    stream: int | None = None
    """The number of a stream that is open to the kernel's actor, if it has one."""
    incarnation: int = 0


class Connect(Op[Connected], frozen=True, rename={"incarnation": "life"}):
    """Waits a few seconds for the kernel to have an actor, or for its state or reason to differ from `seen`.

    With a `request` it first creates the kernel, or revives a dead one. Repeating it is harmless.
    """

    wire_name = "Connect"
    id: str
    client: str
    request: Request | None = None
    incarnation: int = 0
    """How many times the kernel has been created or revived, so that a repeated request is not taken for another."""
    owner: Owner | None = None
    seen: tuple[State, str | None] = (State.pending, None)


class Wake(Op[None], frozen=True):
    """Returns when a hibernated kernel has an actor again."""

    wire_name = "Wake"
    id: str


class Find(Op[KernelInfo], frozen=True):
    """The living kernel of that name or id, else the one that died last."""

    wire_name = "Find"
    namespace: str
    name: str


class ListKernels(Op[list[KernelInfo]], frozen=True):
    wire_name = "ListKernels"
    namespace: str | None = None
    dead: bool = False


class StopKernel(Op[KernelInfo], frozen=True):
    wire_name = "StopKernel"
    id: str
    reason: str
    incarnation: int = 0
    """The last one that this client has asked for. A `Connect` for it that is still on its way will start nothing."""
    keeps_checkpoints: bool = False
    """Whether the kernel is to be revived, and so is not being closed."""


class OwnerExited(Op[None], frozen=True):
    wire_name = "OwnerExited"
    id: str
    client: str


class DetachKernel(Op[KernelInfo], frozen=True):
    wire_name = "DetachKernel"
    id: str


class ResizeKernel(Op[Report], frozen=True):
    wire_name = "ResizeKernel"
    id: str
    resources: Resources
    label_selector: dict[str, str] | None = None
    force: bool = False
    timeout: float = 600
    token: str = ""
    """The name by which `CancelResize` refers to this resize."""
    profile: str | None = None
    """Another profile, whose resources then apply where `resources` names none. An empty name means no profile."""


class CancelResize(Op[None], frozen=True):
    """Give up a resize that still waits for resources. One that has them goes on."""

    wire_name = "CancelResize"
    id: str
    token: str


class HibernateKernel(Op[Report], frozen=True):
    wire_name = "HibernateKernel"
    id: str
    force: bool = False


class Cell(Struct):
    """A cell that ran. Its outputs are in nbformat; `cut` counts the bytes of earlier ones that were not kept."""

    id: str
    code: str
    execution_count: int | None = None
    outputs: list[dict[str, Any]] = []
    running: bool = False
    cut: int = 0
    cell_id: str = ""
    """Its id in the notebook that it was run from."""
    ended: float = 0


class KernelHistory(Op[list[Cell]], frozen=True):
    """Recent cells, also of a kernel that is hibernated or dead."""

    wire_name = "KernelHistory"
    id: str


class Explain(Op[list[tuple[float, str]]], frozen=True):
    wire_name = "Explain"
    id: str


class ListProfiles(Op[dict[str, str]], frozen=True):
    """Returns the name and the description of each profile that the client may use."""

    wire_name = "ListProfiles"


class BlobSize(Op[int | None], frozen=True):
    """Returns the size of a file in state_dir, such as `packages/NAME` or `snapshots/NAME`, or None if it is absent."""

    wire_name = "BlobSize"
    name: str


class PutBlob(Op[None], frozen=True):
    wire_name = "PutBlob"
    name: str
    upload: str
    offset: int
    data: bytes
    last: bool


class GetBlob(Op[bytes], frozen=True):
    wire_name = "GetBlob"
    name: str
    offset: int


# Asked of a kernel's actor: over the link, or from inside the kernel.


class Launch(Op[KernelInfo], frozen=True):
    """Start the process. `env` may hold secrets, which is why this does not pass through Ray."""

    wire_name = "Launch"
    env: dict[str, str] = {}
    cwd: str | None = None
    moved: bool = False
    """Whether the kernel has come from another node. `cwd` may then not exist on this one."""
    place: str = ""
    """The working directory within scratch, on a node that lacks `cwd`."""
    packages: PackageSpec | None = None
    arguments: tuple[str, ...] = ()
    """Further arguments for the kernel's command line."""
    connection_name: str = ""
    """The name of the client's connection file, which the kernel's own then has too."""
    restore: RestoreCheckpoint | None = None
    fork: str = ""
    """For a fork: the name under which its parent has stored the rest of this launch."""


class Restart(Op[KernelInfo], frozen=True):
    """With `launch`, the new process gets its variables and packages. All else stays as it was."""

    wire_name = "Restart"
    launch: Launch | None = None


class ListPackages(Op[Installed], frozen=True):
    wire_name = "ListPackages"


class Describe(Op[KernelInfo], frozen=True):
    wire_name = "Describe"


class MarkedHistory(Op[list[Cell]], frozen=True):
    """Recent cells. A status message on iopub, with the client's name as its `mark`, shows where they end."""

    wire_name = "MarkedHistory"


class Leave(Op[None], frozen=True):
    """This client will not come back, so its unread output need not be kept."""

    wire_name = "Leave"


# Asked only from inside a kernel, about itself.


class History(Op[list[Cell]], frozen=True):
    wire_name = "History"


class Stop(Op[None], frozen=True):
    wire_name = "Stop"


class Detach(Op[None], frozen=True):
    wire_name = "Detach"


class Hibernate(Op[None], frozen=True):
    """Hibernate this kernel when its cells have finished. A refusal is shown under the next cell."""

    wire_name = "Hibernate"
    force: bool = False


class Resize(Op[list[str]], frozen=True):
    """Resize this kernel when the cell ends. The outcome is shown under the next cell.

    Returns the ids of the cells queued behind this one. The kernel skips them, and is sent them again later.
    """

    wire_name = "Resize"
    resources: Resources
    label_selector: dict[str, str] | None = None
    force: bool = False
    after_cell: bool = True


# Told to clients, as one-part messages on the shell channel, so that they follow the output before them.


class Notice(Struct, tag="notice"):
    text: str
    good: bool = False
    """Whether nothing is amiss, so that it is not to be shown in red."""
    progress: bool = False
    """Whether it says why the kernel has yet to start, and is of no interest afterwards."""
    detached: bool = False
    """Whether it says that the kernel has detached itself, so that its owner is to leave it running."""
    of_process: bool = False
    """Whether it describes the kernel's present process, and would be untrue of the next one."""


class Ended(Struct, tag="ended"):
    """The kernel's process is gone, and with it the cells that it had been sent."""

    reason: str
    restarted: bool = False
    expected: bool = False
    shell: int = 0
    """How far this client's shell messages had come. Later ones go to the next process."""
    lineage: str = ""
    """After a restart, the lineage of the checkpoints that the old process made."""


Event = Notice | Ended
