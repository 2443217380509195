"""Plays seeded schedules on the simulated cluster, and names each that fails."""

import sys
import traceback

import click
from simulated.scenario import FAULTS, PAIRS, Scenario


def schedules(seeds, sweep):
    for seed in seeds:
        if not sweep:
            yield seed, {}
            continue
        steps = Scenario(seed, step=sys.maxsize).run().steps
        for step in range(steps):
            yield seed, {"step": step, "fault": FAULTS[(seed + step) % len(FAULTS)]}


@click.command()
@click.argument("first", type=int)
@click.argument("count", default=1)
@click.option(
    "--sweep", is_flag=True, help=f"Play each seed with a fault at each await. {len(PAIRS)} seeds have all pairs."
)
@click.option("--step", type=int, help="The await at which the fault comes.")
@click.option("--fault", type=click.Choice(FAULTS))
def main(first, count, sweep, **given):
    """Play COUNT seeds from FIRST on. A single schedule is shown with its log."""
    played = failed = 0
    for seed, options in schedules(range(first, first + count), sweep):
        scenario, played = Scenario(seed, **(options or given)), played + 1
        try:
            scenario.run()
        except Exception as error:
            failed += 1
            about = f"{scenario.first} and {scenario.second} from {scenario.client_count}, {scenario.state}"
            problem = traceback.format_exc() if count == 1 and not sweep else repr(error)[:300]
            click.echo(f"{seed} --step {scenario.step} --fault {scenario.fault!r} ({about}): {problem}")
        if count == 1 and not sweep:
            click.echo("\n".join(scenario.world.log.lines))
    click.echo(f"{played - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
