"""What has happened, and whether it was allowed to."""

import math
import re
import threading
import time
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from raykernels import ClusterUnreachable

FELT_FOR = 20
"""Seconds after a fault in which it may still be the cause."""
REASONS = {
    "kernel": "killed by SIGKILL",
    "actor": "its actor (died|or its Ray cluster ended)",
    "spare": "its actor (died|or its Ray cluster ended)",
    "node": "left the cluster|its actor or its Ray cluster ended",
    "head": "its actor or its Ray cluster ended|ended with its cluster",
    "drain": "left the cluster|its node was drained|its actor or its Ray cluster ended",
    "disk": "No space left|too little room|has room for only|is full",
    "store_full": "No space left",
    "store_read_only": "Read-only file system",
    "store_damaged": "damaged",
}
"""The faults that may end a kernel or fail a call, and what the reason must then say. Others may cost nothing."""
ASKED_FOR = ("it was closed", "it was restarted while hibernated", "This kernel has no checkpoint")
"""The last is the end of a revival that had nothing to restore."""
OPEN_A_LINK = ("start", "visit", "restart", "restore", "fork", "branch", "notebook", "private_ray")
OF_ANY_CALL = ("spare", "node", "drain", "head", "upgrade")
OF_STORAGE = ("disk", "store_full", "store_read_only")


@dataclass
class Fault:
    kind: str
    target: str
    """A kernel's name, the start of a node's id, or nothing if it strikes all."""
    began: float = field(default_factory=time.time)
    ended: float = math.inf

    def felt(self, since, until):
        return self.began <= until and since <= self.ended + FELT_FOR


class Tally:
    def __init__(self, log):
        self._log, self._lock = log, threading.RLock()
        self.counts = defaultdict(Counter)
        self.faults, self.violations, self.acknowledged = [], [], []

    def note(self, text):
        with self._lock:
            print(clock(time.time()), text, file=self._log)

    def count(self, group, name, number=1):
        with self._lock:
            self.counts[group][name] += number

    def violate(self, check, text, details=""):
        recent = ", ".join(f"{fault.kind} {fault.target} at {clock(fault.began)}" for fault in self.faults[-3:])
        report = f"VIOLATION ({check}): {text}\n  Last faults: {recent or 'none'}\n{details}".rstrip()
        with self._lock:
            self.violations.append(check)
            self.note(report)
            print(clock(time.time()), report, flush=True)

    def crashed(self, who):
        self.violate("exception", f"{who} met an exception that is not the API's.", traceback.format_exc())

    def felt(self, since, *kinds):
        return any(fault.kind in kinds and fault.felt(since, time.time()) for fault in self.faults)

    def check_file(self, name, lines, written, details=str):
        """`lines` is the user's copy of a file that the kernel holds open, and must have all that it has written."""
        if [line for line in lines if line in written] != written:
            self.violate("file", f"{name} wrote {written}, and its user's copy has {lines}.", details())

    def check_output(self, token, heard, printed, whole):
        """A cell that was cut short may have lost only its end."""
        if heard != (printed if whole else printed[: len(heard)]):
            self.violate("output", f"{token} printed {len(printed)} characters, and these came: {heard!r:.500}")

    def check_variables(self, token, held, expected, details=str):
        if held != expected:
            self.violate("variables", f"{token} found {held}, and not {expected}.", details())

    def check_story(self, name, story):
        """Every end in it must be its user's wish, or name a fault that struck it or its node."""
        node = None
        for at, text in story:
            node = placed[1] if (placed := re.match(r"Placed on .*\(node (\w+)\)", text)) else node
            if node is None and (named := re.search(r"\((\w+)\), left the cluster", text)):
                node = named[1]  # a long story has lost its beginning
            if not text.startswith("Ended: ") or text[7:].startswith(ASKED_FOR):
                continue
            struck = [fault.kind for fault in self.faults if fault.target in (name, node, "") and fault.felt(at, at)]
            if causes := [kind for kind in struck if kind in REASONS and re.search(REASONS[kind], text)]:
                self.count("deaths", causes[-1])
            else:
                self.violate("death", f"No fault explains this of {name}. {text}", told(story))

    def check_failure(self, name, action, error, since, details=str):
        """A call may fail if its kernel was struck, or a node or an actor that it may have been going to.

        Only one that opens a new link may fail for want of the network.
        """
        dials = action in OPEN_A_LINK and isinstance(error, ClusterUnreachable)
        for fault in reversed(self.faults):
            struck = {**dict.fromkeys(OF_ANY_CALL, True), "link": dials, "relay": dials}
            struck |= {kind: re.search(REASONS[kind], str(error)) for kind in OF_STORAGE}
            struck["store_damaged"] = fault.target == name and REASONS["store_damaged"] in str(error)
            if struck.get(fault.kind, fault.target == name) and fault.felt(since, time.time()):
                return self.count("calls that a fault failed", action)
        self.violate("failure", f"No fault explains that {action} of {name} raised {error!r}", details())

    def check_cells(self, ledger):
        """`ledger` has a token for each time that a cell began."""
        runs = Counter(ledger)
        self.count("cells", "acknowledged", len(self.acknowledged))
        self.count("cells", "cut short", len(runs.keys() - self.acknowledged))
        for token in sorted({*runs, *self.acknowledged}):
            if runs[token] != 1:
                self.violate("once", f"The cell {token} ran {runs[token]} times.")

    def check_batch(self, finished, pauses, failed, stuck):
        self.count("batch", "tasks", finished)
        self.count("batch", "pauses", pauses)
        if failed or stuck:
            self.violate("batch", f"{failed} batch tasks failed, and {stuck} never finished.")

    def summary(self):
        lines = [f"{group}: {_listed(counts)}" for group, counts in sorted(self.counts.items())]
        kinds = f" ({_listed(Counter(self.violations))})" if self.violations else ""
        return "\n".join([*lines, f"violations: {len(self.violations)}{kinds}"])


def _listed(counts):
    return ", ".join(f"{name} {number}" for name, number in sorted(counts.items()))


def clock(at):
    return f"{time.strftime('%H:%M:%S', time.localtime(at))}.{int(at % 1 * 1000):03}"


def told(story):
    return "".join(f"    {clock(at)} {text}\n" for at, text in story[-12:])
