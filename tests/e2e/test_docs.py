"""The manual's examples run."""

import re
from pathlib import Path

import pytest
from support import python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
RUNS = "import (ray, )?raykernels\n\n|import asyncio\nfrom raykernels"


def blocks(language):
    return [
        pytest.param(code, id=page.stem)
        for page in PAGES
        for code in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]


@pytest.mark.parametrize("code", [block for block in blocks("python") if re.match(RUNS, block.values[0])])
def test_an_example_runs(cluster, code, tmp_path):
    if "ray.init" in code:  # which this process must never call
        python(code, cwd=tmp_path, env={"RAY_ADDRESS": cluster.address})
    else:
        exec(code, {})
