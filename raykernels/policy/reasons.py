"""Reasons that both the controller and a supervisor may have to give a user."""

from __future__ import annotations

from collections.abc import Mapping

from ..model import Checkpoint, Report
from ..units import format_duration

_MOST_NAMED = 50
EFFECTS_STAY = "Files, and all other effects outside the kernel, stay as they are."
EXITED = "its process exited with code 0"
DRAINED = "its node was drained, and its cell did not stop when it was interrupted at the deadline"


def silent_owner(grace: float) -> str:
    return f"its owner was silent for longer than its grace of {format_duration(grace)}"


def too_old(max_lifetime: float) -> str:
    return f"it reached the cluster's max_lifetime of {format_duration(max_lifetime)}"


def draining(host: str, when: str | None, obstacle: str) -> str:
    """Warn a kernel's user that its node is being drained. `obstacle` says why an idle kernel has not left."""
    if obstacle:
        plan = f"The kernel cannot move, since {obstacle}. Save your work, or delete what is in the way."
        end = f"It runs here until {when}, and is then saved without whatever cannot be kept."
    else:
        plan = "The kernel moves to another node when its cells have finished."
        end = f"A cell that still runs at {when} is interrupted."
    return f"This kernel's node, {host}, is being drained. {plan}{f' {end}' if when else ''}"


def salvaged(checkpoint: Checkpoint) -> str:
    """Say what a kernel has that was lost with Ray's head, and is woken from its checkpoint."""
    doubts = {**checkpoint.doubts, "files and packages": "those that were only on its old node are gone"}
    return (
        f"It had been lost with its node, and has its variables as they were after cell {checkpoint.execution_count}. "
        f"Any later cell is not in it, and was not run again.{shortfalls(checkpoint.skipped, doubts)}"
    )


def variables(skipped: Mapping[str, str], most: int | None = None) -> str:
    """List the variables, or the first `most` of them, each with why it cannot be kept."""
    named = [f"{name} ({why})" for name, why in list(skipped.items())[:most]]
    more = len(skipped) - len(named)
    return "; ".join([*named, f"and {more} more"] if more else named)


def shortfalls(skipped: Mapping[str, str], doubts: Mapping[str, str]) -> str:
    """Say what a hibernation or a move lost and what it left in doubt, in sentences that each follow a space."""
    lost = f" It lost {variables(skipped, _MOST_NAMED)}." if skipped else ""
    return lost + (f" These may differ: {variables(doubts, _MOST_NAMED)}." if doubts else "")


def not_loaded(skipped: Mapping[str, str], doubts: Mapping[str, str]) -> str:
    """Say which variables a snapshot did not bring back, and how to try loading them again."""
    retry = " To load a variable again, mend the cause and run `%raykernel retry`."
    lost = f" These did not come back: {variables(skipped, _MOST_NAMED)}.{retry}" if skipped else ""
    return lost + shortfalls({}, doubts)


DELETE_OR_FORCE = "Delete those, or go on with force=True."


def as_flags(text: str) -> str:
    """Rewrite the arguments that an error's advice names as the flags of a command or a magic."""
    return text.replace("force=True", "--force")


def checkpoint(checkpoint: Checkpoint) -> str:
    name = f" {checkpoint.name}" if checkpoint.name else ""
    return f"the checkpoint{name} of cell {checkpoint.execution_count}"


def _cells_after(checkpoint: Checkpoint, last_cell: int) -> str:
    first = checkpoint.execution_count + 1
    if last_cell <= first:
        return f" Cell {first} is not in it, and was not run again." if last_cell == first else ""
    return (
        f" Cells {first} {'and' if last_cell == first + 1 else 'to'} {last_cell} are not in it, and were not run again."
    )


def recovered(death: str, checkpoint: Checkpoint, last_cell: int, report: Report) -> str:
    """Say why a notebook's kernel died, which cell's state it has again, and what it lacks."""
    state = f"It is back, with its variables as they were after cell {checkpoint.execution_count}."
    return f"{death} {state}{_cells_after(checkpoint, last_cell)}{shortfalls(report.skipped, report.doubts)}"


def not_recovered(death: str, passed_over: Mapping[str, str]) -> str:
    why = f"It could not use {variables(passed_over, most=3)}" if passed_over else "It had no checkpoint yet"
    return f"{death} This is a new one, without its variables. {why}."


def went_back(checkpoint: Checkpoint | None, report: Report) -> str:
    """Say what `%raykernel undo` or `%raykernel restore` has done."""
    state = f"after cell {checkpoint.execution_count}" if checkpoint else "before the first cell"
    return f"The variables are back as they were {state}.{shortfalls(report.skipped, report.doubts)}"
