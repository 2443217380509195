"""What a user does beside their own kernel."""

import time

import nbformat

import raykernels
from raykernels import KernelNotFound, RayKernelsError
from raykernels.client.discovery import relay
from raykernels.jupyter import unattended
from raykernels.wire import ops
from raykernels.wire.runs import ReleaseRun

from .tally import OF_ANY_CALL, OF_STORAGE

STEP = """
import time
print({token!r}, file=open({ledger!r}, "a"), flush=True)
steps = [*globals().get("steps", []), {token!r}]
time.sleep(1)
with open({file!r}, "w") as file:  # without a close, Python says nothing of a full disk
    file.write(" ".join(steps))
print(*steps)
"""
TASKS = "import ray; ray.init(); sum(ray.get([ray.remote(lambda n: n * n).remote(n) for n in range(10)]))"


def insist(site, op, done_if):
    """Ask until the service has done it, or says that there is nothing to do."""
    while True:
        try:
            return relay.ask(site.endpoint, op)
        except RayKernelsError as error:
            if done_if in str(error):
                return None
            time.sleep(1)


def run_notebook(site, tally, user, token):
    """Its result is whole and exact, or says that it is not and a fault explains that."""
    began, project, tokens = time.time(), site.folder / "notebooks" / user, [f"{token}.{step}" for step in range(3)]
    project.mkdir(parents=True, exist_ok=True)
    cells = [STEP.format(token=step, ledger=str(site.ledger), file=f"{token}.txt") for step in tokens]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    arguments = {"num_cpus": 0.25, "namespace": user}
    info = unattended.hand_over(project / "job.ipynb", notebook, arguments, None, False)
    while True:
        try:
            info = relay.ask(site.endpoint, ops.Find(user, info.id))
            fetched = unattended.fetch(site.endpoint, unattended.wait(site.endpoint, info, tally.note), project / "out")
            break
        except KernelNotFound:
            raise
        except RayKernelsError as error:
            tally.note(f"{info.name} could not be fetched yet: {error!r:.300}")
            time.sleep(1)
    insist(site, ReleaseRun(info.id), "knows no kernel")
    printed = [
        "".join(out.text for out in cell.outputs if out.get("name") == "stdout" and "[raykernels]" not in out.text)
        for cell in nbformat.read(project / "out", 4).cells
    ]
    for step in range(fetched.done - bool(fetched.error and "failed with" in fetched.error)):
        tally.acknowledged.append(tokens[step])
        tally.check_output(tokens[step], printed[step], " ".join(tokens[: step + 1]) + "\n", whole=True)
    if fetched.error or fetched.notes:
        if not tally.felt(began, *OF_ANY_CALL, *OF_STORAGE):
            tally.violate("notebook", f"No fault explains that {info.name} said {fetched.error} {fetched.notes}")
    elif not (file := project / f"{token}.txt").exists() or file.read_text().split() != tokens:
        tally.violate("notebook", f"{info.name} said that all was well, and {file} is missing or wrong.")
    tally.count("notebooks", "cut short" if fetched.error else "whole")


def use_private_ray(tally, user):
    with raykernels.start(num_cpus=1, namespace=user, isolation="sandbox", checkpoints=False) as kernel:
        if (total := kernel.execute(TASKS).raise_for_error().text) != "285":
            tally.violate("private Ray", f"The tasks of {user} gave {total}.")
