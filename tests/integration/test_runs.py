"""`raykernels run` and `raykernels result`. The nodes get a mirror, as if they could not see the folder."""

import json
import os
import signal
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from support import cli, cli_json, until

import raykernels

WAIT = "import os, time\nprint('waiting', flush=True)\nwhile not os.path.exists({!r}): time.sleep(0.02)"


@pytest.fixture
def project(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYKERNELS_SYNC_ALWAYS", "1")
    monkeypatch.setenv("RAYKERNELS_NAMESPACE", "runs")
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def write(path, *cells):
    nbformat.write(new_notebook(cells=[new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]), path)


def shown(path):
    """Each code cell's count, and the text or the error of its outputs."""
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    texts = [[out.get("text") or out.get("ename") or out.data["text/plain"] for out in cell.outputs] for cell in cells]
    return [(cell.execution_count, "".join(text)) for cell, text in zip(cells, texts, strict=True)]


def test_run_streams_takes_parameters_and_saves_until_it_is_interrupted(project, tmp_path):
    stale = new_code_cell("print('never')", execution_count=9, outputs=[nbformat.v4.new_output("stream", text="old")])
    defaults = new_code_cell("rate, name = 1, ''", metadata={"tags": ["parameters"]})
    write("in.ipynb", defaults, "print(repr(rate), name)", WAIT.format("never"), stale)
    command = [sys.executable, "-m", "raykernels", "run", "in.ipynb", "-o", tmp_path / "out.ipynb", "--allow-errors"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "-p", "rate", "0.5", "-p", "name", "it's"], **pipes) as running:
        assert [running.stdout.readline() for _ in range(3)][1:] == ["0.5 it's\n", "waiting\n"]
        until(lambda: (tmp_path / "out.ipynb").exists() and shown(tmp_path / "out.ipynb")[3][1] == "waiting\n")
        running.send_signal(signal.SIGTERM)
        assert "was interrupted" in running.communicate()[1]
    assert running.returncode == 1
    assert shown(tmp_path / "out.ipynb")[2:] == [(3, "0.5 it's\n"), (4, "waiting\nKeyboardInterrupt"), (None, "")]
    until(lambda: not raykernels.list_kernels())


def test_a_notebook_runs_on_alone_through_a_move_and_its_result_is_fetched(project, cluster, tmp_path):
    for name, text in {".gitignore": "*.bin\n", "named.bin": "named", "mine.txt": "old", "plain.txt": "old"}.items():
        (project / name).write_text(text)
    write(
        "job.ipynb",
        new_markdown_cell("# A job"),
        "from pathlib import Path\nPath('early.txt').write_text('1')\nkept = 42",
        WAIT.format(str(tmp_path / "go")),
        "%raykernel resize --gpus 1 --label name=a",
        new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]}),
        "for name in ('mine.txt', 'plain.txt', 'early.txt', 'model.bin'): Path(name).write_text('new')",
        "print(kept, Path('named.bin').read_text()); unclosed = open('log.txt', 'w'); _ = unclosed.write('end')",
    )
    name = cli_json("run", "job.ipynb", "--no-wait", "--label=name=b")["name"]
    until(lambda: "waiting" in cli("logs", name).stdout)
    assert "1 of 6 cells" in cli("ls").stdout
    assert "is still running, after 1 of 6 cells" in cli("result", name).stdout
    assert shown("job.out.ipynb")[:3] == [(1, ""), (2, "waiting\n"), (None, "")]
    assert (project / "early.txt").read_text() == "1"

    (project / "mine.txt").write_text("edited meanwhile")
    (tmp_path / "go").touch()
    fetched = json.loads(cli("result", name, "--wait", "--json").stdout)
    assert (fetched["done"], fetched["has_ended"], fetched["error"]) == (6, True, None)
    cells = shown("job.out.ipynb")
    assert "The kernel moved" in cells[3][1]
    assert cells[3][1].endswith("ZeroDivisionError")
    assert cells[5] == (6, "42 named\n")
    [theirs] = project.glob("mine.kernel-*.txt")
    assert fetched["notes"] == [f"mine.txt has changed here since the run began. The run's version is {theirs.name}."]
    files = {file.name: file.read_text() for file in [*project.glob("*.txt"), *project.glob("*.bin")]}
    assert files == {
        **dict.fromkeys(["plain.txt", "early.txt", "model.bin", theirs.name], "new"),
        **{"mine.txt": "edited meanwhile", "named.bin": "named", "log.txt": "end"},
    }
    assert not raykernels.list_kernels()
    until(lambda: cluster.free("GPU") == 2)
    until(lambda: "have been fetched before" in cli("result", name).stderr)


@pytest.mark.parametrize(
    ("cell", "ename", "said"),
    [
        ("1 / 0", "ZeroDivisionError", "Cell 2 of 3 failed with ZeroDivisionError"),
        ("import os; os._exit(7)", "KernelDied", "The kernel ended in cell 2 of 3: its process exited with code 7"),
    ],
)
def test_a_run_that_fails_keeps_what_it_made_and_another_machine_can_fetch_it(project, tmp_path, cell, ename, said):
    write("job.ipynb", "_ = open('made.txt', 'w').write('made')", cell, "print('never')")
    name = cli_json("run", "job.ipynb", "--no-wait")["name"]
    for receipt in (raykernels.paths.home() / "runs").iterdir():
        receipt.unlink()
    done = cli("result", name, "--wait", check=False, cwd=tmp_path)
    assert done.returncode == 1
    assert said in done.stderr
    assert [text for _, text in shown(tmp_path / name / f"{name}.ipynb")] == ["", ename, ""]
    assert sorted(os.listdir(tmp_path / name)) == [f"{name}.ipynb", "made.txt"]


def test_what_cannot_be_run_or_fetched_is_refused(project, start):
    write("empty.ipynb", new_markdown_cell("Nothing"))
    assert "has no code to run" in cli("run", "empty.ipynb", "--no-wait", check=False).stderr
    assert "'a; b' is not such a name" in cli("run", "empty.ipynb", "-p", "a; b", "1", check=False).stderr
    assert "has no result" in cli("result", start().name, check=False).stderr
