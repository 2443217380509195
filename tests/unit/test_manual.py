"""The manual's links lead somewhere, and its reference says what the code does."""

import inspect
import re
import runpy
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

import raykernels
from raykernels import cli, config
from raykernels.cluster import store
from raykernels.jupyter import commands

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def read(name):
    return (ROOT / "docs" / name).read_text()


def quoted(text):
    """The names that a text has as code, without their arguments."""
    spans = re.findall(r"`([^`]+)`", re.sub(r"^```.*?^```", "", text, flags=re.M | re.S))
    return {name[0] for span in spans if (name := re.match(r"[\w.]+", span))}


def anchors(page):
    headings = re.findall(r"^#+ (.+)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    def is_broken(target, anchor):
        file = page.parent / target if target else page
        return not file.exists() or (anchor and anchor not in anchors(file))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if is_broken(*link)] == []


@each_page
def test_the_configs_are_valid(page, tmp_path):
    for text in re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.M | re.S):
        (file := tmp_path / "config.toml").write_text(text)
        config.load(file)
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text(), "The README does not list it."


def test_the_command_lines_page_is_up_to_date():
    assert read("reference/cli.md") == runpy.run_path(str(ROOT / "docs/reference/write_cli.py"))["page"]()


def test_help_lists_each_command_under_one_task():
    shown = CliRunner().invoke(cli.cli, ["--help"]).output
    assert sorted(re.findall(r"^  ([a-z]+)  ", shown, re.M)) == sorted(cli.cli.list_commands(None))
    assert "Operate the service:" in shown


def keys_of(kind, prefix=""):
    for field in msgspec.inspect.type_info(kind).fields:
        named = getattr(field.type, "value_type", None)
        if isinstance(field.type, msgspec.inspect.StructType):
            yield from keys_of(field.type.cls, f"{field.name}.")
        elif isinstance(named, msgspec.inspect.StructType):
            yield from keys_of(named.cls, f"{field.name}.NAME.")
        else:
            yield prefix + field.name


def test_every_key_of_the_config_is_listed_with_its_default(tmp_path):
    rows = [line.split("|")[1:3] for line in read("reference/configuration.md").splitlines() if line.startswith("| `")]
    assert sorted(key for first, _ in rows for key in quoted(first)) == sorted(keys_of(config.Config))
    stated = {key.strip("` "): text.strip() for key, text in rows if re.fullmatch(r' (\d+|`[\w"]+`) ', text)}
    literals = {key: text.strip("`") for key, text in stated.items()}
    lines = (
        f"{key} = {text!r}" if re.match(r"\d+[A-Za-z]", text) else f"{key} = {text}" for key, text in literals.items()
    )
    (file := tmp_path / "config.toml").write_text("\n".join(lines))
    assert len(stated) > 30
    assert config.load(file) == config.Config()


def test_the_api_is_listed():
    names = [*raykernels.__all__, *inspect.signature(raykernels.start).parameters]
    names += [*raykernels.KernelInfo.__struct_fields__, *raykernels.Checkpoint.__struct_fields__]
    names += [name for name in dir(raykernels.Kernel) if not name.startswith("_")]
    assert set(names) - quoted(read("reference/api.md")) == set()


def test_the_magics_are_listed():
    assert set(commands.commands.commands) - quoted(read("users/magics.md")) == set()


def test_what_is_stored_is_listed():
    source = "".join(file.read_text() for file in (ROOT / "raykernels").rglob("*.py"))
    folders = {
        *re.findall(r'paths\.home\(\) / "(\w+)"', source),
        *re.findall(r"\((\w[\w|]+)\|", store._BLOB.pattern)[0].split("|"),
    }
    assert len(folders) > 12
    assert folders - quoted(read("reference/stored.md")) == set()
