"""Users work on three nodes beside batch jobs, while everything that they depend on fails in turn.

It runs in network, process and mount namespaces of its own, so it needs Linux and util-linux.
"""

import os
import random
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

import click
import psutil

TESTS = Path(__file__).resolve().parents[1] / "tests/support"
sys.path.insert(0, str(TESTS))

from soaking import leftovers  # noqa: E402
from soaking.faults import KINDS, UPGRADE, Faults  # noqa: E402
from soaking.site import Site  # noqa: E402
from soaking.tally import Tally  # noqa: E402
from soaking.users import Crowd  # noqa: E402

_OUTSIDE = "RAYKERNELS_SOAK_OUTSIDE"


def confine():
    """Run this program again where it can mount a disk, and sees no process but its own."""
    mounts = os.readlink("/proc/self/ns/mnt")
    if _OUTSIDE not in os.environ:
        os.environ[_OUTSIDE] = mounts
        os.execv(sys.executable, [sys.executable, str(TESTS / "confine.py"), sys.executable, *sys.argv])
    if os.environ[_OUTSIDE] == mounts:
        raise click.ClickException("The soak needs namespaces of its own, and this system allows none.")


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.softirq


def soak(site, tally, seed, seconds, users, gap, patience, kinds):
    site.start_batch(seed)
    began, burnt = time.monotonic(), busy_seconds()
    gap = min(gap, seconds / len(kinds))
    crowd = Crowd(site, tally, seed, users, gap, patience)
    threading.Thread(target=crowd.watch, daemon=True).start()
    Faults(site, tally, crowd, random.Random(seed), kinds).run(seconds, gap)
    crowd.finish()
    took = time.monotonic() - began
    tally.count("run", "seconds", round(took))
    tally.count("run", "cores busy", round((busy_seconds() - burnt) / took, 2))
    tally.check_cells(site.ledger.read_text().split())
    tally.check_batch(**site.finish_batch(patience))
    leftovers.check_they_are_seen(site, tally)
    leftovers.check_none(site, tally)


@click.command(help=__doc__)
@click.option("--minutes", default=30.0, show_default=True, help="It goes on until every kind of fault has occurred.")
@click.option("--seed", default=1, show_default=True, help="Fixes the choices. The timing is the machine's.")
@click.option("--users", default=8, show_default=True, type=click.IntRange(1, 12))
@click.option("--gap", default=14.0, show_default=True, help="Sets the pace: about the seconds between faults.")
@click.option("--patience", default=90.0, show_default=True, help="Seconds after which a call counts as hung.")
@click.option("--logs", type=click.Path(file_okay=False, path_type=Path), help="Default: a temporary folder.")
@click.option("--without", multiple=True, type=click.Choice([*KINDS, UPGRADE]), help="Leave out a kind of fault.")
def main(minutes, seed, users, gap, patience, logs, without):
    confine()
    folder = (logs or Path(tempfile.mkdtemp(prefix="soak-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "soak.log").open("w", buffering=1) as log, Site(folder, from_release=UPGRADE not in without) as site:
        tally = Tally(log)
        try:
            soak(site, tally, seed, minutes * 60, users, gap, patience, [kind for kind in KINDS if kind not in without])
        except Exception:
            tally.crashed("the soak")
    click.echo(tally.summary())
    if tally.violations or logs:
        click.echo(f"The soak's log and Ray's are in {folder}.")
    else:
        shutil.rmtree(folder)
    sys.stdout.flush()
    os._exit(bool(tally.violations))  # a caller that hangs would hold up an orderly exit


if __name__ == "__main__":
    main()
