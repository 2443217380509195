"""People who each keep a kernel, and check all that it tells them."""

import ast
import contextlib
import itertools
import queue
import random
import re
import sys
import threading
import time
import traceback

from support import Threads

import raykernels
from raykernels import ClusterUnreachable, InvalidRequest, RayKernelsError, StateLoss
from raykernels.client import api, loop
from raykernels.client.discovery import relay
from raykernels.wire import ops
from raykernels.wire.checkpoints import RemoveCheckpoint, UndoCell

from . import errands
from .tally import told

DECK = {"run": 12, "visit": 1, "crunch": 1, "restart": 1, "resize": 1, "move": 2, "hibernate": 2, "close": 1}
DECK |= {"sync": 2, "undo": 1, "fork": 1, "branch": 1, "notebook": 1, "private_ray": 1}
OF_RELEASE = ("run", "visit", "crunch", "resize", "move", "hibernate", "close")
"""What is asked of a kernel that release 0.1 has started."""
NEW_ACTOR = ("close", "move", "hibernate", "fork", "branch", "notebook", "private_ray")
"""Each of these leads to one, which costs a second or two of CPU. So they are rationed."""
CELL = """
import os, pathlib, subprocess, time
print({token!r}, file=open({ledger!r}, "a"), flush=True)
ran = dict(globals().get("ran", ()), **{{{token!r}: {token!r} * 10_000}})
for n in range({lines}):
    print({token!r}, n, "x" * {width}, flush=True)
    time.sleep({pause})
{extra}
[token for token in ran if ran[token] == token * 10_000]
"""
HELD = "[token for token, text in globals().get('ran', {}).items() if text == token * 10_000]"
MIRRORED = """
if "log" not in globals():
    log = open({log!r}, "ab", buffering=0)
assert pathlib.Path("input").read_text() == {token!r}, "the cell has read an old file"
if log.write(line := {token!r}.encode() + b"\\n") != len(line):
    raise OSError("No space left")
"""
PACKAGED = "import soaked; thing = globals().get('thing') or soaked.Thing(); assert type(thing) is soaked.Thing"
WRITE = "pathlib.Path('notes').write_bytes(os.urandom(50_000))"
ORPHAN = "os.system('setsid sleep infinity >/dev/null 2>&1 &')"
CRUNCH = """
first = str(min(os.sched_getaffinity(0)))
subprocess.run(["taskset", "-c", first, "nice", "-n19", "timeout", "1", "sh", "-c", "while :; do :; done"])
"""
LEAVE_KERNELS = """
import raykernels
for number in range({size}):
    user = f"user{{number}}"
    with raykernels.start(num_cpus=0.25, name=f"{{user}}-old", namespace=user, detached=True) as kernel:
        kernel.hibernate() if number % 2 else None
None
"""


class User(threading.Thread):
    def __init__(self, name, crowd, seed, delay):
        super().__init__(name=name, daemon=True)
        self._crowd, self._site, self._tally, self._delay = crowd, crowd.site, crowd.tally, delay
        self._chance, self._serial = random.Random(f"{seed} {name}"), itertools.count()
        self._kernel, self._ran, self._doubtful = None, [], set()
        self._boundaries = {0: [[]]}
        """What the kernel held after each cell that it acknowledged, by its execution count, which a restart reuses."""
        self._has_orphan = False
        """Then a move or a hibernation has to be forced."""
        self._project, self._logged = None, []
        """The folder that is mirrored, if one is, and what the present process has written to its open file there."""
        self._is_packaged = self._is_inherited = self._is_unwakeable = False
        self._told = []
        """The notices since the last cell was checked."""
        self.kernel_name, self.info = "", None
        self.action, self.since = None, 0

    def run(self):
        try:
            self._crowd.over.wait(self._delay)
            if self._crowd.inherits:
                self._inherit()
            for action in self._deal():
                if self._crowd.over.wait(min(self._chance.expovariate(4), 1) * self._crowd.pace):
                    break
                if not self._kernel:
                    self._attempt("start")
                elif self._site.is_old or (self._is_inherited and action not in OF_RELEASE):
                    self._attempt("run")
                elif action == "private_ray" and not self._crowd.may_start_a_ray():
                    continue
                else:
                    self._attempt(action if action not in NEW_ACTOR or self._crowd.may_cost_an_actor() else "run")
            for action in ("run", "close"):
                if self._kernel:
                    self._attempt(action)
        except Exception:
            self._tally.crashed(self.name)
        self.action = None

    def _deal(self):
        deck = [action for action, copies in DECK.items() for _ in range(copies)]
        while True:
            yield from self._chance.sample(deck, len(deck))

    def _attempt(self, action):
        self.action, self.since = action, time.time()
        if self._look() and action != "close":
            action = "close" if self._is_inherited else self._chance.choice(["restore", "restore", "restart", "close"])
        elif self._is_unwakeable and action != "close":
            action = "restart"
        self.action = action
        self._tally.count("actions", action)
        self._tally.note(f"{self.kernel_name or self.name} {action}")
        if action not in ("run", "crunch"):
            self._crowd.stirred.put(self)
        try:
            getattr(self, f"_{action}")()
            self._tally.note(f"{self.kernel_name} {action} done")
        except RayKernelsError as error:
            self._tally.note(f"{self.kernel_name} {action} raised {error!r:.400}")
            self._tally.check_failure(self.kernel_name, action, error, self.since, self.details)
            self._is_unwakeable = "Its saved variables are damaged" in str(error)
            if action in ("restart", "restore", "undo"):  # it may or may not have kept its variables
                self._doubtful.update(self._ran)
                self._ran = []
        self._look()
        self.action = None

    def _look(self):
        """Whether the kernel is dead."""
        self.info = self._kernel and self._kernel.info()
        dead = self.info and self.info.state == "dead"
        if dead:
            self._logged = []  # Its user is told that its last files may not have come back.
        if dead and not self.info.reason:
            self._tally.violate("death", f"{self.kernel_name} is dead, and its user is not told why.", self.details())
        return dead

    def _story(self):
        while True:
            with contextlib.suppress(ClusterUnreachable):
                info = api.look_up(self._site.endpoint, self.kernel_name, self.name, dead=True)
                return relay.ask(self._site.endpoint, ops.Explain(info.id))

    def details(self):
        with contextlib.suppress(RayKernelsError):
            return told(self._story())
        return ""

    def _cell(self, extra=""):
        """Chosen now, to be run later and perhaps on another thread."""
        token, chance = f"{self.name}.{next(self._serial)}", self._chance
        lines, width, pause = chance.choice([(1, 1, 0), (5, 10, 0.05), (20, 80, 0.05), (20, 20_000, 0)])
        extra = extra or chance.choice([""] * 10 + [WRITE] * 9 + [ORPHAN])
        self._has_orphan |= extra == ORPHAN
        if self._project:
            (self._project / "input").write_text(token)
            extra += MIRRORED.format(token=token, log=f"{self.kernel_name}.log")
        if self._is_packaged:
            extra += f"\n{PACKAGED}"
        code = CELL.format(
            token=token, ledger=str(self._site.ledger), lines=lines, width=width, pause=pause, extra=extra
        )
        printed = "".join(f"{token} {n} {'x' * width}\n" for n in range(lines))
        return token, code, printed

    def _execute(self, kernel, token, code, printed):
        heard, began = [], time.time()
        try:
            result = kernel.execute(code, on_output=heard.append)
            if result.error and result.error.ename == "KeyboardInterrupt" and self._tally.felt(began, "drain"):
                raise result.error
        except RayKernelsError:
            self._doubtful.add(token)
            stdout = "".join(output["text"] for output in heard if output.get("name") == "stdout")
            self._tally.check_output(token, stdout, printed, whole=False)
            raise
        self._tally.acknowledged.append(token)
        self._ran.append(token)
        self._tally.check_output(token, result.stdout, printed, whole=True)
        if result.error and "an old file" in result.error.evalue and self._was_told("ot sync|not in sync"):
            return self._tally.count("cells", "told of an old file")
        result.raise_for_error()
        self._logged += [token] if self._project else []
        held = [token for token in ast.literal_eval(result.text) if token not in self._doubtful]
        if self._was_told("It had been lost with its node|is damaged, so") and held[-1:] == [token]:
            self._ran, self._logged = held, []  # It was woken from an older checkpoint, and has said so.
            self._tally.count("cells", "told of an older checkpoint")
        self._told.clear()
        self._tally.check_variables(token, held, self._ran, self.details)
        self._ran = held
        self._boundaries.setdefault(result.execution_count, []).append(ast.literal_eval(result.text))

    def _was_told(self, pattern):
        return any(re.search(pattern, text) for text in self._told)

    def _listen(self, kernel):
        """A program's notices would go to the terminal, where they could not be told from other users'."""

        def hear(text, good=False):
            self._tally.note(f"{self.kernel_name} is told: {text:.400}")
            self._told.append(text)

        bridge = kernel._bridge
        bridge.notice = hear
        if bridge.workdir:
            bridge.workdir._notices.tell = hear
        return kernel

    def _beside_a_cell(self, change):
        """Half of the time, a cell is sent just before or just after the change has begun."""
        if self._chance.random() < 0.5:
            return change()
        cell = self._cell()
        first, second = self._chance.sample([change, lambda: self._execute(self._kernel, *cell)], 2)
        with Threads(2) as threads:
            calls = [threads.submit(first)]
            time.sleep(self._chance.uniform(0, 0.2))
            calls.append(threads.submit(second))
        for call in calls:
            call.result()

    def _inherit(self):
        self.kernel_name, self._is_inherited = f"{self.name}-old", True
        self._kernel = self._listen(raykernels.get(self.kernel_name, self.name))

    def _start(self):
        self.kernel_name, self._ran, self._logged = f"{self.name}-k{next(self._serial)}", [], []
        self._has_orphan = self._is_inherited = self._is_unwakeable = False
        self._boundaries, chance = {0: [[]]}, self._chance
        self._project = chance.choice([None, self._site.folder / "projects" / self.name])
        self._is_packaged = chance.random() < 0.25
        if self._project:
            self._project.mkdir(parents=True, exist_ok=True)
        kernel = raykernels.start(
            num_cpus=0.25,
            name=self.kernel_name,
            namespace=self.name,
            idle_timeout=chance.choice([None, None, 0.75 * self._crowd.pace]),
            shared_actor=chance.random() < 0.3,
            workdir=self._project,
            packages=self._packages,
        )
        self._kernel = self._listen(kernel)

    @property
    def _packages(self):
        return ["--no-index", f"--find-links={self._site.wheels}", "soaked"] if self._is_packaged else None

    def _sync(self):
        self._kernel.sync()
        if self._project and self._logged:
            lines = (self._project / f"{self.kernel_name}.log").read_text().split()
            self._tally.check_file(self.kernel_name, lines, self._logged, self.details)

    def _undo(self):
        """Either the last cell is undone exactly, or nothing is and the user is told."""
        self._run()
        time.sleep(self._chance.uniform(0, 2))
        before = list(self._ran)
        self._run()
        try:
            loop.run(self._kernel._bridge.undo(UndoCell()))
        except (InvalidRequest, StateLoss) as error:
            if "Nothing was undone" not in str(error):
                raise
        else:
            self._tally.count("cells", "undone")
            self._ran, self._has_orphan = before, False

    def _check_copy(self, copy):
        """A copy has the kernel's variables, and what it does to them is its own affair."""
        held = ast.literal_eval(copy.execute(HELD).raise_for_error().text)
        copy.execute("ran = {}")
        if not self._was_told("It had been lost with its node|is damaged, so"):
            held = [token for token in held if token not in self._doubtful]
            self._tally.check_variables(f"a copy of {self.kernel_name}", held, self._ran, self.details)

    def _fork(self):
        with contextlib.ExitStack() as stack:
            for fork in [stack.enter_context(fork) for fork in ([] if self._has_orphan else self._kernel.fork(2))]:
                self._check_copy(fork)

    def _branch(self):
        """Save a checkpoint with a name, and start another kernel from it."""
        name = f"checkpoint-{next(self._serial)}"
        try:
            self._kernel.checkpoint(name, force=self._has_orphan)
            with raykernels.start(num_cpus=0.25, namespace=self.name, restore=name, packages=self._packages) as copy:
                self._check_copy(copy)
        finally:
            errands.insist(self._site, RemoveCheckpoint(self.name, name), "no checkpoint")

    def _notebook(self):
        errands.run_notebook(self._site, self._tally, self.name, f"{self.name}.{next(self._serial)}")

    def _private_ray(self):
        errands.use_private_ray(self._tally, self.name)

    def _run(self):
        self._execute(self._kernel, *self._cell())

    def _visit(self):
        cell = self._cell()
        if self._project:  # Only the client that has started a kernel sends it files.
            self._kernel.sync()
        with self._listen(raykernels.get(self.kernel_name, self.name)) as guest:
            self._execute(guest, *cell)

    def _crunch(self):
        """Starve beside the batch task on its node, which is what gets that paused."""
        (flag := self._site.crunch / (self.info.node_id or "none")).touch()
        try:
            self._execute(self._kernel, *self._cell(CRUNCH))
        finally:
            flag.unlink(missing_ok=True)

    def _restart(self):
        self._kernel.restart()
        self._ran, self._doubtful, self._has_orphan, self._is_unwakeable = [], set(), False, False

    def _restore(self):
        """After a death, the variables must be exactly those of the boundary that the checkpoint names."""
        try:
            report = self._kernel.restore()
        except RayKernelsError as error:
            if not re.search("has no checkpoint|cannot be restored.*damaged", str(error)):
                raise
            return self._restart()
        told = self._kernel.checkpoints()[0].execution_count
        result = self._kernel.execute(HELD)
        held = ast.literal_eval(result.text)
        self._boundaries.setdefault(result.execution_count, []).append(held)
        # A cell that ended just before the death may be in the checkpoint, though its reply never came.
        if held not in self._boundaries.get(told, []) and not (held and held[-1] in self._doubtful):
            text = f"{self.kernel_name} came back with {held}, and after cell {told} had {self._boundaries.get(told)}."
            self._tally.violate("recovery", f"{text} It said {report}.", self.details())
        self._tally.count("cells", "recoveries")
        self._ran, self._has_orphan = [token for token in held if token not in self._doubtful], False

    def _resize(self):
        cpus, memory = self._chance.choice([0.1, 0.25, 0.5]), self._chance.choice([0, "400Mi", "500Mi"])
        self._beside_a_cell(lambda: self._kernel.resize(num_cpus=cpus, memory=memory, force=self._has_orphan))

    def _move(self):
        elsewhere = {"name": f"!{self._site.names.get(self.info.node_id, 'head')}"}
        self._beside_a_cell(lambda: self._kernel.resize(label_selector=elsewhere, force=self._has_orphan))

    def _hibernate(self):
        self._beside_a_cell(lambda: self._kernel.hibernate(force=self._has_orphan))

    def _close(self):
        kernel, self._kernel = self._kernel, None
        kernel.close()
        # A client that has only attached leaves a dead kernel's checkpoints to its owner, and none waits long for that.
        is_unsure = self.info.state == "dead" and self._tally.felt(self.since, "head", "controller", "relay", "link")
        if self._is_inherited or is_unsure or self._was_told("checkpoints (could not be deleted|may be kept)"):
            errands.insist(self._site, ops.StopKernel(kernel.id, "it was closed"), "knows no kernel")
        self._tally.check_story(self.kernel_name, self._story())


class Crowd:
    def __init__(self, site, tally, seed, size, pace, patience):
        """A user thinks for a quarter of `pace` on average, and the crowd asks for one new actor in each."""
        self.site, self.tally, self._patience = site, tally, patience
        self.pace, self._next_actor, self._next_ray = pace, 0, 0
        self.inherits = site.is_old
        if self.inherits:
            with site.install.program(site.cluster.env) as old_client:
                old_client(LEAVE_KERNELS.format(size=size))
        self.over, self.stirred = threading.Event(), queue.SimpleQueue()
        self.users = [User(f"user{number}", self, seed, number * pace / 3) for number in range(size)]
        self._hung = set()
        for user in self.users:
            user.start()

    def may_cost_an_actor(self):
        if allowed := time.monotonic() > self._next_actor:
            self._next_actor = time.monotonic() + self.pace
        return allowed

    def may_start_a_ray(self):
        """That takes ten seconds of CPU, so it is rationed further."""
        if allowed := time.monotonic() > self._next_ray:
            self._next_ray = time.monotonic() + 3 * max(self.pace, 10)
        return allowed

    def watch(self):
        while True:
            time.sleep(1)
            for user in self.users:
                if user.action and user not in self._hung and time.time() > user.since + self._patience:
                    stack = "".join(traceback.format_stack(sys._current_frames()[user.ident])[-6:])
                    text = f"{user.action} of {user.kernel_name} has not returned in {self._patience:g}s."
                    self.tally.violate("hang", text, stack + user.details())
                    self._hung.add(user)

    def finish(self):
        """Each user runs a last cell and closes the kernel."""
        self.over.set()
        for user in self.users:
            while user.is_alive() and user not in self._hung:
                user.join(0.2)
