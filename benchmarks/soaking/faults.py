"""What goes wrong. Every kind is dealt once before any comes again."""

import contextlib
import errno
import functools
import os
import queue
import random
import subprocess
import threading
import time

import psutil
from support import cli

from .site import WORKERS
from .tally import Fault

KINDS = ("kernel", "actor", "spare", "template", "preemptor", "relay", "controller", "node", "link", "disk")
KINDS += ("store_full", "store_read_only", "store_damaged", "drain", "head")
UPGRADE = "upgrade"
"""This one comes first, and only once."""
FIND_WITHIN = 60


class Faults:
    def __init__(self, site, tally, crowd, chance, kinds):
        self._site, self._tally, self._crowd, self._chance = site, tally, crowd, chance
        self._kinds = kinds
        self._repairs = {}

    def run(self, seconds, gap):
        end = time.monotonic() + seconds
        if self._site.is_old:
            time.sleep(gap)
            self._lasting(UPGRADE, self._site.upgrade)
        for dealt, kind in enumerate(self._deal()):
            if dealt >= len(self._kinds) and time.monotonic() > end:
                break
            time.sleep(self._chance.uniform(0, gap))
            for other, repair in self._repairs.items():  # An operator mends the store before they put the service up.
                if other == kind or (other.startswith("store") and kind.startswith(("store", "head"))):
                    repair.join()
            deadline = time.monotonic() + FIND_WITHIN
            while not getattr(self, f"_{kind}")(self._someone_in_the_middle(gap)):
                if time.monotonic() > deadline:
                    self._tally.violate("service", f"For {FIND_WITHIN}s there was no {kind} to strike.")
                    break
        for repair in self._repairs.values():
            repair.join()

    def _deal(self):
        while True:
            yield from self._chance.sample(self._kinds, len(self._kinds))

    def _someone_in_the_middle(self, seconds):
        """A start or a move is brief, so a fault that came at a random time would seldom meet one."""
        stirred = self._crowd.stirred
        while not stirred.empty():
            stirred.get()
        with contextlib.suppress(queue.Empty):
            user = stirred.get(timeout=seconds)
            time.sleep(random.expovariate(1 / 0.08))
            return user
        return random.choice(self._crowd.users)

    def _record(self, kind, target="", detail=""):
        """Before it is done, since a user may feel it at once."""
        self._tally.faults.append(fault := Fault(kind, target))
        self._tally.count("faults", kind)
        self._tally.note(f"FAULT {kind} {target} {detail}")
        return fault

    def _kill(self, kind, pid, target="", detail=""):
        try:
            process = psutil.Process(pid) if pid and pid > 1 else None
        except psutil.NoSuchProcess:
            return False
        if process:
            self._record(kind, target, f"{detail} pid {pid}").ended = time.time()
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(process)

    def _kill_one(self, kind, actors):
        name, pid, node = random.choice(actors or [("", 0, "")])
        return self._kill(kind, pid, node[:8], name)

    def _repair_later(self, fault, seconds, repair):
        def mend():
            repair()
            fault.ended = time.time()
            self._tally.note(f"REPAIRED {fault.kind}")

        self._repairs[fault.kind] = timer = threading.Timer(seconds, mend)
        timer.start()
        return True

    def _kernel(self, user):
        info = user.info
        return info and self._kill("kernel", info.pid, info.name)

    def _actor(self, user):
        info = user.info
        found = self._site.actors(info.actor_name) if info and info.actor_name else []
        return found and self._kill("actor", found[0][1], info.name, found[0][0])

    def _spare(self, user):
        """One that no user knows of: a spare, or one that a kernel is starting on or moving to."""
        known = {info.actor_name for info in (each.info for each in self._crowd.users) if info}
        return self._kill_one("spare", [actor for actor in self._site.actors("kernel-") if actor[0] not in known])

    def _template(self, user):
        """The actor, or only its fork server."""
        actors, servers = self._site.actors("template-"), []
        for name, pid, node in actors:
            with contextlib.suppress(psutil.Error):
                servers += [(f"server of {name}", child.pid, node) for child in psutil.Process(pid).children()]
        return self._kill_one("template", actors + servers)

    def _preemptor(self, user):
        return self._kill_one("preemptor", self._site.actors("preemptor-"))

    def _relay(self, user):
        return self._kill_one("relay", self._site.actors("relay"))

    def _controller(self, user):
        return self._kill_one("controller", self._site.actors("controller"))

    def _node(self, user):
        site, name = self._site, self._chance.choice(WORKERS)
        fault = self._record("node", site.node_id(name)[:8], name)
        site.cluster.nodes[name].kill()
        fault.ended = time.time()
        site.add_node(name)
        return True

    def _link(self, user):
        network, how = self._site.network, self._chance.choice(["cut", "down", "half-open"])
        fault = self._record("link", detail=how)
        network.go_half_open() if how == "half-open" else network.cut(stay_down=how == "down")
        return self._repair_later(fault, self._chance.uniform(0.5, 3), lambda: setattr(network, "up", True))

    def _lasting(self, kind, strike, target="", detail=""):
        fault = self._record(kind, target, detail)
        strike()
        fault.ended = time.time()
        self._tally.note(f"REPAIRED {kind}")
        return True

    def _head(self, user):
        return self._lasting("head", self._site.replace_head)

    def _drain(self, user):
        site, name = self._site, self._chance.choice(WORKERS)
        node = site.node_id(name)

        def drain():
            said = cli("drain", node, "--deadline=20s", check=False, timeout=180)
            self._tally.note(f"{said.stdout}{said.stderr}")
            site.cluster.nodes[name].kill()

        self._lasting("drain", drain, node[:8], name)
        site.add_node(name)
        return True

    def _disk(self, user):
        return self._fill("disk", self._site.scratch)

    def _store_full(self, user):
        return self._fill("store_full", self._site.store)

    def _fill(self, kind, disk):
        fault, filler = self._record(kind), disk / "filler"
        assert disk.is_mount()
        with filler.open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
        return self._repair_later(fault, self._chance.uniform(3, 8), filler.unlink)

    def _store_read_only(self, user):
        fault, store = self._record("store_read_only"), self._site.store
        subprocess.run(["mount", "--bind", "-o", "ro", store, store], check=True)
        unmount = functools.partial(subprocess.run, ["umount", "--lazy", store], check=True)
        return self._repair_later(fault, self._chance.uniform(3, 8), unmount)

    def _store_damaged(self, user):
        """Garble a kernel's record, or a piece of one of its checkpoints."""
        state, info = self._site.store / "state", user.info
        files = [*state.glob(f"records/{info.id}.json"), *state.glob(f"checkpoints/{info.id}/*")] if info else []
        with contextlib.suppress(FileNotFoundError, IndexError), (file := random.choice(files)).open("r+b") as opened:
            self._record("store_damaged", info.name, str(file.relative_to(state)))  # It is never repaired.
            opened.seek(os.fstat(opened.fileno()).st_size // 2)
            return opened.write(b"\xff" * 16)
        return False
