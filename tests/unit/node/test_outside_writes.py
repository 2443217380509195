"""What a kernel says of writes that leave its mirror."""

import re
from types import SimpleNamespace

import pytest
from support import python

from raykernels.node.inkernel.outside import OutsideWrites


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    mirror = tmp_path / "scratch/workdirs/0123456789ab/notebooks"
    mirror.mkdir(parents=True)
    monkeypatch.chdir(mirror)
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # as in a sandbox, where it is /tmp
    writes = OutsideWrites(mirror, {})

    def run(code):
        writes.before_cell(None)
        exec(f"import os, pathlib\n{code}", {})
        writes.after_cell(SimpleNamespace(info=SimpleNamespace(raw_cell=code)))
        return capsys.readouterr().err

    return run


def test_a_write_above_the_mirror_is_named_once(run):
    assert run("os.mkdir(os.pardir + os.sep + 'models'); pathlib.Path('inside').touch()") == ""
    assert "../models/m.pkl was written outside" in run("(pathlib.Path.cwd().parent / 'models' / 'm.pkl').touch()")
    assert run("pathlib.Path('../models/n.pkl').touch()") == ""


def test_an_absolute_path_is_named_once_if_the_cell_wrote_it(run, tmp_path):
    assert run("open('/etc/passwd').close(); open('/dev/null', 'w').close()") == ""
    write = f"pathlib.Path('{tmp_path}/out.csv').touch()"
    assert f"{tmp_path}/out.csv was written outside" in run(write)
    assert run(write) == ""


CELLS = """
import os, sys
from IPython import InteractiveShell
from raykernels.node.inkernel import outside

outside.install(shell := InteractiveShell.instance())
shell.run_cell("import os, pathlib, shutil, sqlite3, subprocess, tempfile; out = pathlib.Path.home() / 'out'")
for cell in {cells!r}:
    shell.run_cell(cell).raise_error()
    print("next", file=sys.stderr)
"""
NAMED_BY_CELL = {
    "pathlib.Path.home().joinpath('a.csv').write_text('x')": "a.csv",
    "pathlib.Path.home().joinpath('a.csv').write_text('again')": None,
    "pathlib.Path.home().joinpath('there').read_text()": None,
    "pathlib.Path('b').touch(); shutil.move('b', os.environ['HOME'])": "b",
    "sqlite3.connect(os.environ['HOME'] + os.sep + 'c.db').execute('create table t(a)')": "c.db",
    "subprocess.run(['touch', out / 'native'])": "out/native",
    "subprocess.run(['touch', out / 'first', out / 'second'])": "out/first out/second",
    "pathlib.Path.home().joinpath('e1.pt').touch()": "e1.pt",
    "pathlib.Path.home().joinpath('e2.pt').touch()": None,
    "pathlib.Path.home().joinpath('.cache').touch()": None,
    "tempfile.mkstemp(); open(os.dup(1), 'w').close()": None,
    "open(os.path.join(os.environ['RAYKERNELS_SCRATCH'], 'kept'), 'w').close()": None,
    "tempfile.NamedTemporaryFile(dir=out).close()": None,
    "os.chdir(out); open('relative', 'w').close()": "out/relative",
}


def test_a_write_to_a_computed_path_is_named_once_and_housekeeping_is_not(tmp_path):
    mirror, home = tmp_path / "scratch/workdirs/0123456789ab/notebooks", tmp_path / "home"
    for folder in (mirror, home / "out", tmp_path / "tmp"):
        folder.mkdir(parents=True)
    (home / "there").touch()
    places = {"RAYKERNELS_WORKDIR": mirror, "RAYKERNELS_SCRATCH": mirror.parents[2], "HOME": home}
    env = {name: str(path) for name, path in {**places, "TMPDIR": tmp_path / "tmp"}.items()}
    said = python(CELLS.format(cells=list(NAMED_BY_CELL)), env=env, cwd=mirror).stderr.split("next\n")[:-1]
    listed = [re.findall(r"/[^\s,]+", text.partition(" written outside")[0]) for text in said]
    named = [" ".join(sorted(path.removeprefix(f"{home}/") for path in paths)) or None for paths in listed]
    assert named == list(NAMED_BY_CELL.values())
