"""Put results, saved with `--json`, into a page's tables, and draw its chart.

A table goes between `<!-- NAME -->` and `<!-- end -->`, where NAME is its benchmark's. Others are left as they are.
"""

import re
from pathlib import Path

import click
import msgspec

from raykernels.bench import report

PAGE = Path(__file__).parents[1] / "docs/concepts/performance.md"


def table(rows, found):
    lines = [report.COLUMNS, ["---"] * len(report.COLUMNS), *map(report.cells, rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\nMeasured on {found.date}: {found.machine}.\n"


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.File("rb"))
@click.option("--page", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=PAGE)
def main(files, page):
    text, charted = page.read_text(encoding="utf-8"), {}
    for file in files:
        found = msgspec.json.decode(file.read(), type=report.Report)
        for name, rows in found.results.items():
            place = re.search(rf"<!-- {re.escape(name)} -->\n(.*?)<!-- end -->", text, re.S)
            if place is None:
                raise click.ClickException(f"{page} has no place for {name}. Add <!-- {name} --> and <!-- end -->.")
            text = text[: place.start(1)] + table(rows, found) + text[place.end(1) :]
            # Rows with a target, and the peers: a chart of all would be too long to read.
            charted[name] = [row for row in rows if row.target or name == "peers"]
    page.write_text(text, encoding="utf-8")
    report.plot([row for rows in charted.values() for row in rows], page.with_suffix(".png"))


if __name__ == "__main__":
    main()
