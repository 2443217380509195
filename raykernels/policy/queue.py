"""Decides the order in which waiting requests get their resources."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..model import Resources
from .capacity import Node, shortfall

OVERDUE_AFTER = 60
"""After this many seconds a request goes before all younger ones, which may then not take what it waits for."""

Shape = tuple[tuple[tuple[str, float], ...], tuple[tuple[str, str], ...]]


@dataclass(eq=False)
class Ticket:
    kernel: str
    namespace: str
    want: Resources
    selector: dict[str, str]
    arrived: float
    is_of_user: bool = False
    """Whether it was made with a credential, so that its maker may not learn other users' names."""
    shape: Shape = field(init=False)

    def __post_init__(self) -> None:
        self.shape = (tuple(sorted(self.want.items())), tuple(sorted(self.selector.items())))


class FairQueue:
    """Among requests for the same thing, the namespace that runs fewest kernels goes first, then the oldest.

    The cost of a decision grows with the number of shapes and namespaces, not with the number of requests.
    """

    def __init__(self) -> None:
        self.running: Counter[str] = Counter()
        self._lines: dict[Shape, dict[str, list[Ticket]]] = {}

    def add(self, ticket: Ticket) -> None:
        line = self._lines.setdefault(ticket.shape, {}).setdefault(ticket.namespace, [])
        at = len(line)
        while at and line[at - 1].arrived > ticket.arrived:
            at -= 1
        line.insert(at, ticket)

    def remove(self, ticket: Ticket) -> None:
        lines = self._lines[ticket.shape]
        lines[ticket.namespace].remove(ticket)
        if not lines[ticket.namespace]:
            del lines[ticket.namespace]
        if not lines:
            del self._lines[ticket.shape]

    def count(self, shape: Shape) -> int:
        return sum(map(len, self._lines.get(shape, {}).values()))

    def fronts(self, now: float) -> list[Ticket]:
        """The next request of each shape, in the order in which they should be tried."""

        def turn(ticket: Ticket) -> tuple[int, float]:
            return -1 if now - ticket.arrived >= OVERDUE_AFTER else self.running[ticket.namespace], ticket.arrived

        return sorted((min((line[0] for line in lines.values()), key=turn) for lines in self._lines.values()), key=turn)


def overdue_before(ticket: Ticket, fronts: list[Ticket], now: float) -> list[Ticket]:
    return [other for other in fronts if now - other.arrived >= OVERDUE_AFTER and other.arrived < ticket.arrived]


def open_to(ticket: Ticket, fronts: list[Ticket], nodes: Iterable[Node], now: float) -> list[Node]:
    """The nodes that suit `ticket`, less those where it would take what an overdue request is waiting for."""
    overdue = overdue_before(ticket, fronts, now)

    def kept(node: Node) -> bool:
        return any(
            node.suits(other.want, other.selector) and shortfall(other.want, node.unheld).keys() & ticket.want.keys()
            for other in overdue
        )

    return [node for node in nodes if node.suits(ticket.want, ticket.selector) and not (overdue and kept(node))]
