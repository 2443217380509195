"""What a kernel says of writes that leave its mirror."""

from types import SimpleNamespace

import pytest

from raykernels.node.inkernel.outside import OutsideWrites


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    mirror = tmp_path / "scratch/workdirs/0123456789ab/notebooks"
    mirror.mkdir(parents=True)
    monkeypatch.chdir(mirror)
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # as in a sandbox, where it is /tmp
    writes = OutsideWrites(mirror)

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
