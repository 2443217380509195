"""What is known about a checkpoint, and the operations on checkpoints.

A checkpoint's bytes are kept in chunks, which are named by their content. One of them, the index, lists the others.
"""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from ..model import Checkpoint, Report
from .calls import Op

CHUNK_SIZE = 4 * 2**20
Chunk = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}-[0-9]{1,7}\Z")]
"""A chunk's name: the XXH3-128 of its bytes, and their number."""
CellIds = Annotated[tuple[Annotated[str, Meta(max_length=100)], ...], Meta(max_length=100)]


def size_of(chunk: str) -> int:
    return int(chunk.rpartition("-")[2])


class Index(Struct, frozen=True):
    """The chunks of a checkpoint: those of its pickles, in order, and those of its large buffers."""

    pickles: list[Chunk]
    buffers: list[Chunk]
    version: Annotated[int, Meta(le=1)] = 1


class Entry(Struct, frozen=True):
    """A checkpoint, as the service knows it."""

    checkpoint: Checkpoint
    index: Chunk
    kernel: str
    """The id of the kernel that made it. Only the checkpoints of one kernel share chunks."""
    lineage: str
    """It is the same for all checkpoints from one empty start of the kernel to the next."""
    cells: CellIds = ()
    """The message ids of the last few cells whose effects it has, oldest first."""
    node_id: str = ""
    had_temporary_files: bool = False
    is_automatic: bool = True
    store: str | None = None
    """The `checkpoints.store` that holds its chunks. None means `state_dir`."""

    @property
    def id(self) -> str:
        return self.checkpoint.id


# Asked by clients: of the controller, and then of a kernel's actor.


class ListCheckpoints(Op[list[Checkpoint]], frozen=True):
    """Returns the checkpoints of one kernel, or else the named ones of the namespace, newest first."""

    wire_name = "ListCheckpoints"
    namespace: str
    kernel: str | None = None


class RemoveCheckpoint(Op[Checkpoint], frozen=True):
    wire_name = "RemoveCheckpoint"
    namespace: str
    name: str


class SaveCheckpoint(Op[Checkpoint], frozen=True):
    wire_name = "SaveCheckpoint"
    name: str | None = None
    force: bool = False


class RestoreCheckpoint(Op[Report], frozen=True):
    """Replace the kernel's process by one that has loaded a checkpoint. A `Launch` may carry this too."""

    wire_name = "RestoreCheckpoint"
    checkpoint: str | None = None
    """Its name or id. By default it is the kernel's newest."""
    death: str | None = None
    """How a notebook's kernel died. It then gets the newest checkpoint since its last restart, or else starts empty."""
    last_cell: int = 0
    """The execution count of the last cell that the client saw begin."""
    stored_launch: bool = False
    """Whether the client did not start the kernel, which is therefore launched as it was the last time."""
    ended_lineage: str = ""
    """The lineage that the last restart ended. The kernel's actor may have died before it told the controller."""


class UndoCell(Op[str], frozen=True):
    """Take the variables back to before the last cell. Returns a sentence that says what the kernel now has."""

    wire_name = "UndoCell"
    force: bool = False


class LastRestore(Op[Report], frozen=True):
    """Returns what the checkpoint that the kernel was launched from brought back."""

    wire_name = "LastRestore"


# Asked by a kernel's process, of its supervisor.


class CheckpointRoom(Op[int | None], frozen=True):
    """Returns how many new bytes an automatic checkpoint may write, or None if they have been turned off."""

    wire_name = "CheckpointRoom"


class CheckpointWritten(Op[str], frozen=True):
    """The chunks are in the node's folder. Returns the checkpoint's id."""

    wire_name = "CheckpointWritten"
    index: Chunk
    report: Report
    created: float
    execution_count: int
    cells: CellIds = ()
    had_temporary_files: bool = False


class CheckpointNotWritten(Op[None], frozen=True):
    """The user is told the `reason`, if there is one."""

    wire_name = "CheckpointNotWritten"
    reason: str = ""
    has_turn: bool = True
    """Whether no other process is writing, so that the chunks of this attempt can be collected."""


class AfterCell(Op[list[str]], frozen=True):
    """Save or restore a checkpoint when this cell ends. The outcome is shown under the next cell.

    Returns the ids of the cells queued behind this one. The kernel skips them, and is sent them again later.
    """

    wire_name = "AfterCell"
    save: SaveCheckpoint | None = None
    restore: RestoreCheckpoint | None = None
    undo: CellIds | None = None
    """The cells whose effects the kernel has. It goes back to before the last of them."""
    force: bool = False
    """Whether to undo even if the checkpoint lacks some variables."""


# Asked by the service's actors, of each other.


class Missing(Struct, frozen=True):
    store: str | None
    chunks: list[str]


class OfferCheckpoint(Op[Missing], frozen=True):
    """Returns some of the chunks that the store lacks. If it lacks none, the checkpoint is kept from now on."""

    wire_name = "OfferCheckpoint"
    entry: Entry
    failure: str = ""
    is_awaited: bool = False
    """Why the last upload of a chunk failed, if it did."""


class StoredCheckpoints(Op[list[Entry]], frozen=True):
    """Returns a kernel's checkpoints in the store, or else the one with this name or id, if that kernel may load it."""

    wire_name = "StoredCheckpoints"
    kernel: str
    name: str | None = None


class LocalCheckpoints(Op[list[Checkpoint]], frozen=True):
    """Returns the automatic checkpoints on the kernel's node."""

    wire_name = "LocalCheckpoints"


class PublishCheckpoint(Op[None], frozen=True):
    """Returns once the store has this checkpoint of the kernel's node, by default the newest."""

    wire_name = "PublishCheckpoint"
    id: str | None = None


class RemoveLocalCopy(Op[None], frozen=True):
    """Asks a template actor to delete a kernel's checkpoints from its node."""

    wire_name = "RemoveLocalCopy"
    scratch: str
    kernel: str
    node_id: str
