"""The table of a kernel's phases."""

import re
from pathlib import Path

import pytest

from raykernels.policy.lifecycle import (
    TRANSITIONS,
    BridgePhase,
    ControllerPhase,
    IllegalTransition,
    Lifecycle,
    SupervisorPhase,
)


def test_an_illegal_transition_raises_and_changes_nothing():
    changes = []
    lifecycle = Lifecycle("k", BridgePhase.CLOSED, lambda: changes.append(1))
    with pytest.raises(IllegalTransition, match=r"CLOSED to BridgePhase.STARTING: a restart"):
        lifecycle.enter(BridgePhase.STARTING, "a restart")
    assert (lifecycle.phase, changes) == (BridgePhase.CLOSED, [])


@pytest.mark.parametrize(
    ("party", "ending"), [(ControllerPhase, "DEAD"), (SupervisorPhase, "ENDING"), (BridgePhase, "CLOSING")]
)
def test_the_manual_draws_the_table(party, ending):
    """The diagrams leave out the arrows to the ending phase, which every living phase has."""
    page = (Path(__file__).parents[3] / "docs/design/design.md").read_text(encoding="utf-8")
    diagram = page.partition(f"%% {party.__name__}")[2].partition("```")[0]
    drawn = set(re.findall(r"(\w+) --> (\w+)", diagram))
    over = {ending, "RETIRED", "ENDED", "CLOSED"}
    implied = {(phase.name, ending) for phase in party if phase.name not in over}
    assert drawn | implied == {(phase.name, after.name) for phase in party for after in TRANSITIONS[phase]}
