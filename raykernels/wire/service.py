"""The operations that the service's actors ask of each other. No client may ask for one."""

from __future__ import annotations

from msgspec import Struct

from ..config import Config
from ..errors import AccessDenied
from ..model import Grant, KernelInfo, Report, Request, Resources
from .calls import Op
from .frames import Keys


class Principal(Struct, frozen=True):
    """Who is making a call."""

    service: bool = False
    """Whether the caller is one of the service's own actors."""
    namespace: str | None = None
    """The only namespace that the caller may touch."""
    grant: Grant | None = None
    """Set if the caller has only a credential. That is a user's if there is a namespace, and otherwise a gateway's."""
    login: str = ""
    """`user@host`, as the caller stated it. Only the audit log has a use for this and the next."""
    address: str = ""

    def check_namespace(self, namespace: str) -> None:
        if self.namespace not in (None, namespace):
            raise AccessDenied(f"This credential is for the namespace {self.namespace!r}, not {namespace!r}.")


SERVICE = Principal(service=True)


class Settings(Struct, frozen=True):
    """What the service was put up with. Ray keeps it, so a new controller or relay finds it."""

    config: Config
    release: str
    build: str
    embedded: bool = False
    state_dir: str | None = None
    """The folder that the controller has claimed, once it has."""
    keeps_config: bool = False
    """Whether `up` was given no config, so that the one in `state_dir` is to take the place of `config`."""
    last_state_dir: str | None = None
    """The `state_dir` of the config that the machine which ran `up` last saw."""
    by: str = ""
    """The login that ran `up`."""
    notes: list[str] = []
    """What the controller has to tell whoever ran `up` about the state that it found."""


class RelayEndpoint(Struct, frozen=True):
    """Where the relay listens, and the keys to it."""

    address: str
    advertised: str
    keys: Keys
    cluster: str
    """Ray's address, as the cluster knows it."""


# Of the relay.


class WhereIsRelay(Op[RelayEndpoint], frozen=True):
    wire_name = "WhereIsRelay"
    actor: bool
    """Whether the keys are for a kernel actor, rather than for the administrator."""


class DropActor(Op[None], frozen=True):
    wire_name = "DropActor"
    name: str


# Of the controller.


class Configure(Op[None], frozen=True):
    wire_name = "Configure"
    config: Config
    by: str = ""


class HolderExited(Op[None], frozen=True):
    """Every client that used this credential has exited, so the kernels that they own end."""

    wire_name = "HolderExited"
    credential: str


class Warm(Op[None], frozen=True):
    """Returns when the spares are ready."""

    wire_name = "Warm"


class ShutDown(Op[None], frozen=True):
    wire_name = "ShutDown"
    force: bool
    by: str = ""


class Unused(Op[float], frozen=True):
    """Returns for how many seconds there has been no kernel to serve."""

    wire_name = "Unused"


class Assignment(Struct, frozen=True):
    """Everything about a kernel that its actor is told."""

    info: KernelInfo
    request: Request
    config: Config
    owner: str | None
    incarnation: int = 0
    group: str | None = None
    """The placement group that the controller made for it. With these two, a lost record can be rebuilt."""
    lineage: str = ""
    """The lineage of the checkpoints that it made on its last actor."""
    new_neighbours: int = 0
    """How many kernels came to its node just before it."""


class Totals(Struct, frozen=True):
    """What a kernel has used since it came to its present actor."""

    cpu_seconds: float = 0
    byte_seconds: float = 0
    busy_seconds: float = 0


class Status(Struct, frozen=True):
    info: KernelInfo
    holding: Resources
    assignment: Assignment | None = None
    """Given if it was asked for, unless this actor has only a copy of the kernel."""
    handed_over: bool = False
    lineage: str = ""
    is_closed: bool = False
    """Whether it was ended for good, so that only its named checkpoints are kept."""
    totals: Totals = Totals()


class Changed(Op[None], frozen=True):
    wire_name = "Changed"
    actor: str
    status: Status
    story: list[str] = []


class Room(Struct, frozen=True):
    """Whether a parked kernel may take its resources back, and if not, what it waits for."""

    granted: bool
    from_batch: bool = False
    reason: str = ""


class Resume(Op[Room], frozen=True):
    """A parked kernel wants its resources back. `refused`: Ray did not grant what seemed free."""

    wire_name = "Resume"
    id: str
    refused: bool


class CheckResize(Op[None], frozen=True):
    """Raises the error that a resize to this size would raise at once, and changes nothing."""

    wire_name = "CheckResize"
    id: str
    resources: Resources
    label_selector: dict[str, str] | None


class TemplateFor(Op[str], frozen=True):
    wire_name = "TemplateFor"
    id: str
    node_id: str


class HibernateIdle(Op[Report], frozen=True):
    wire_name = "HibernateIdle"
    id: str


class Pressure(Op[None], frozen=True):
    """A node is short of memory, so the controller may have to end one of its kernels."""

    wire_name = "Pressure"
    node_id: str
    used: int
    total: int


# Of a template actor.


class Prepare(Op[str], frozen=True, rename={"prewarm_count": "blanks"}):
    """Returns the fork server's socket, once it serves."""

    wire_name = "Prepare"
    prewarm_count: int


class Expect(Op[None], frozen=True):
    """A kernel is on its way, for which a prewarmed kernel should be forked ahead whatever the size of the pool."""

    wire_name = "Expect"


# Of a kernel actor.


class Inspect(Op[Status | None], frozen=True):
    """Returns the status of the actor's kernel, or None from a spare. With `whole`, it includes the assignment."""

    wire_name = "Inspect"
    whole: bool = False


class Join(Op[None], frozen=True, rename={"relay_endpoint": "door"}):
    """A new actor's first call. It returns once the relay can be reached."""

    wire_name = "Join"
    relay_endpoint: RelayEndpoint


class StandBy(Op[None], frozen=True):
    """A spare gets ready for a kernel from this template."""

    wire_name = "StandBy"
    template: str


class Claim(Op[Status | None], frozen=True, rename={"assignment": "seat"}):
    """Gives a spare its kernel. Returns None if Ray refused the resources, and the actor is then still a spare."""

    wire_name = "Claim"
    assignment: Assignment
    template: str
    from_batch: bool
    group: str | None
    restoring: bool
    split: bool = False
    """Exchange `group` for one of each kind, so that the CPUs can be parked. Others may get in between."""


class Update(Op[None], frozen=True, rename={"assignment": "seat"}):
    wire_name = "Update"
    assignment: Assignment


class ResizeHere(Op[bool], frozen=True):
    wire_name = "ResizeHere"
    request: Request
    from_batch: bool


class CanResizeHere(Op[bool], frozen=True):
    wire_name = "CanResizeHere"
    request: Request


class Park(Op[Status], frozen=True):
    wire_name = "Park"


class Freeze(Op[Report], frozen=True):
    """Hold new cells, and store the variables. `if_idle` gives up rather than make a user wait."""

    wire_name = "Freeze"
    force: bool
    if_idle: bool = False
    resize: str = ""
    """The token of the resize that this is for."""
    for_operator: bool = False
    """The kernel has to go, so doubts do not stop this, and a running cell is waited for until `LeaveNow`."""


class Draining(Op[None], frozen=True):
    """The kernel's node is being drained. Its user is shown `warning` if the kernel is busy or stays."""

    wire_name = "Draining"
    warning: str
    stays: bool = False
    """It could not be saved. Ray grants nothing more on that node, so it runs without what it has given back."""


class LeaveNow(Op[None], frozen=True):
    """The present or the next `Freeze` is to interrupt the running cells, and go on whatever that loses."""

    wire_name = "LeaveNow"
    cause: str


class Waiting(Op[None], frozen=True):
    """Tells a kernel what the resize with this token is waiting for."""

    wire_name = "Waiting"
    token: str
    reason: str


class Thaw(Op[None], frozen=True):
    """Give up a hibernation or a move, and serve the clients again."""

    wire_name = "Thaw"


class HandOver(Op[list[str]], frozen=True):
    """Store the link's state. Returns the clients that have unread output or waiting cells."""

    wire_name = "HandOver"
    if_idle: bool = False


class Restore(Op[dict[str, str]], frozen=True):
    """`Load`, as a controller of release 0.1 asks for it. Returns the variables that did not come back."""

    wire_name = "Restore"


class Load(Op[Report], frozen=True):
    """Start the process from the stored variables. Reports those that did not come back, and new doubts."""

    wire_name = "Load"
    is_waking: bool = False
    """Whether the kernel has no other process, so that an older checkpoint is better than a damaged one."""


class TakeOver(Op[Status], frozen=True):
    """Serve the kernel's clients from now on. If the kernel has just arrived, they are shown `notice`."""

    wire_name = "TakeOver"
    notice: str | None = None
    good: bool = False


class Retire(Op[None], frozen=True):
    """Free everything without a word to the clients: the kernel lives on elsewhere."""

    wire_name = "Retire"


class End(Op[None], frozen=True):
    wire_name = "End"
    reason: str
    expected: bool = True
    after_cells: bool = False
    closes: bool = False
    """Whether it ends for good, so that only its named checkpoints are kept."""
