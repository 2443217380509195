"""What release 0.1 offered is still offered. A failure is mended in the code: the pinned files never change."""

from pathlib import Path

import pytest
from surface import PARTS

PINNED = Path(__file__).parent / "release_0_1/surface"


def pinned(part):
    return set((PINNED / f"{part}.txt").read_text().splitlines())


def owner(line):
    return line.rpartition(" | ")[0]


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_removed_or_renamed(part):
    gone = pinned(part) - set(PARTS[part]())
    assert sorted(line for line in gone if not line.endswith(" required")) == []


@pytest.mark.parametrize("part", PARTS)
def test_what_is_added_is_optional(part):
    owners = set(map(owner, pinned(part)))
    added = set(PARTS[part]()) - pinned(part)
    assert sorted(line for line in added if line.endswith(" required") and owner(line) in owners) == []
