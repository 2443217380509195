"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import python

from raykernels import config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_config_is_valid(text, tmp_path):
    (file := tmp_path / "config.toml").write_text(text)
    assert config.load(file).version == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
