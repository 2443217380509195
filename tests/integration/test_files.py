"""A notebook's folder on real Ray nodes that cannot see it, nor each other's scratch."""

import os
import random
import re
import textwrap
import threading
from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager
from kernelspecs import install
from support import cli, cli_json, until, value
from ward import ward  # noqa: F401

import raykernels

# ruff: noqa: F811

HELPERS = "class Box:\n    pass\ndef answer():\n    return 1\n"
ON_HEAD = ["--label", "name=head"]


@pytest.fixture(scope="module")
def blind(ward):
    if not ward.blind:
        pytest.skip("needs mount namespaces")
    return ward


@pytest.fixture
def folder(blind, request):
    folder = blind.projects / request.node.name[:30] / "analysis"
    folder.mkdir(parents=True)
    (folder / "data.csv").write_text("a,b\n1,2\n")
    (folder / "helpers.py").write_text(HELPERS)
    return folder


@pytest.fixture
def start_in(blind, folder, starter):
    return lambda **more: starter(workdir=folder, cluster=blind.address, label_selector={"name": "head"}, **more)


def test_a_notebook_in_a_subfolder_reads_the_file_beside_it(blind, folder):
    manager = KernelManager(kernel_name=install("blind", "provisioner", "--cluster", blind.address, *ON_HEAD))
    manager.start_kernel(cwd=str(folder), env={**os.environ, "JPY_SESSION_NAME": str(folder / "notebook.ipynb")})
    client, printed = manager.blocking_client(), []
    client.start_channels()
    try:
        client.wait_for_ready(120)
        code = f"import os; print(open('data.csv').read().split(), os.path.exists({str(folder)!r}))"
        client.execute_interactive(code + "; open('out.txt', 'w').close()", timeout=120, output_hook=printed.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert "".join(message["content"].get("text", "") for message in printed) == "['a,b', '1,2'] False\n"
    assert (folder / "out.txt").exists()


def test_a_days_work_in_one_folder(start_in, folder, capfd):
    """One kernel goes through all of it, since each start takes seconds."""
    kernel = start_in()
    edits_reach_autoreload_and_outputs_return_during_a_cell(kernel, folder)
    a_ray_task_on_another_node_imports_the_module_beside_the_notebook(kernel, folder)
    a_ray_task_on_the_kernels_node_works_in_its_folder_and_edits_are_told_of(kernel, folder)
    kernel.restart()
    the_folder_follows_through_a_move_and_hibernation(kernel, folder)
    assert "sync" not in capfd.readouterr().err


def edits_reach_autoreload_and_outputs_return_during_a_cell(kernel, folder):
    kernel.execute("%load_ext autoreload\n%autoreload 2\nimport helpers, os, time").raise_for_error()
    for answer in (2, 3):
        (folder / "helpers.py").write_text(f"def answer():\n    return {answer}\n")
        assert kernel.execute("helpers.answer()").text == str(answer)

    code = "log = open('log.txt', 'w')\nwhile True: print('step', file=log, flush=True); time.sleep(0.01)"
    cell = threading.Thread(target=kernel.execute, args=[code])
    cell.start()
    until(lambda: (folder / "log.txt").exists() and (folder / "log.txt").read_text().count("step") > 20)
    assert cell.is_alive()
    kernel.interrupt()
    cell.join()
    kernel.restart()
    assert value(kernel, "import helpers\nhelpers.answer()") == 3


def a_ray_task_on_another_node_imports_the_module_beside_the_notebook(kernel, folder):
    (folder / "package").mkdir()
    (folder / "package/__init__.py").write_text("NAME = 'package'")
    code = """
        import helpers, ray
        ray.init()
        @ray.remote(label_selector={"name": "disk"})
        def task():
            import package
            return helpers.answer(), package.NAME, ray.get_runtime_context().get_node_id()
        answers = ray.get(task.remote())
    """
    assert "cannot see the kernel's folder" in kernel.execute(textwrap.dedent(code)).stderr
    answer, name, node = value(kernel, "answers")
    assert (answer, name) == (3, "package") and node != kernel.info().node_id


def a_ray_task_on_the_kernels_node_works_in_its_folder_and_edits_are_told_of(kernel, folder):
    code = """
        @ray.remote(label_selector={"name": "head"})
        def copy():
            with open("data.csv") as source, open("by-task.csv", "w") as target:
                target.write(source.read())
        ray.get(copy.remote())
    """
    assert kernel.execute(textwrap.dedent(code)).ok
    kernel.sync()
    assert (folder / "by-task.csv").read_text() == "a,b\n1,2\n"
    (folder / "by-task.csv").unlink()
    (folder / "helpers.py").write_text(HELPERS)
    assert "helpers.py changed after ray.init()" in kernel.execute("pass").stderr


def the_folder_follows_through_a_move_and_hibernation(kernel, folder):
    (folder / "helpers.py").write_text(HELPERS)
    (folder / ".gitignore").write_text("*.ckpt")
    before = kernel.info().node_id
    kernel.execute("import helpers, pathlib; box = helpers.Box(); pathlib.Path('made').write_text('1')")
    code = """
        import os, tempfile
        places = ["best.ckpt", os.environ["RAYKERNELS_SCRATCH"] + "/cached", tempfile.mkdtemp() + "/temporary"]
        for place in places:
            pathlib.Path(place).write_text("kept")
        pathlib.Path("huge.ckpt").touch()
        os.truncate("huge.ckpt", 2**40)
    """
    kernel.execute(textwrap.dedent(code)).raise_for_error()
    with pytest.raises(raykernels.StateLoss) as refusal:
        kernel.hibernate()
    assert list(refusal.value.skipped) == ["file huge.ckpt"]
    kernel.execute("os.unlink('huge.ckpt')")
    assert kernel.resize(label_selector={"name": "disk"}).moved and kernel.info().node_id != before
    assert value(kernel, "[open('made').read(), open('data.csv').read(3), type(box).__name__]") == ["1", "a,b", "Box"]
    kernel.hibernate()
    (folder / "data.csv").write_text("new")
    assert value(kernel, "[open('data.csv').read(), helpers.answer()]") == ["new", 1]
    assert value(kernel, "[open(place).read() for place in places]") == ["kept"] * 3
    assert sorted(os.listdir(folder)) == [".gitignore", "data.csv", "helpers.py", "log.txt", "made", "package"]


def test_a_notebook_uses_the_project_around_it(blind, folder, starter, capfd):
    project = folder.parent
    for name in ("data", "src", "models", ".git"):
        (project / name).mkdir()
    files = {".gitignore": "data/", "data/raw.csv": "raw", "data/other.csv": "", "src/lib.py": "X = 1", "extra": "e"}
    for name, text in files.items():
        (project / name).write_text(text)
    kernel = starter(workdir=folder, project="auto", cluster=blind.address, label_selector={"name": "head"})
    code = "import os, sys; sys.path.append('../src'); import lib\n"
    kernel.execute(code + "open('../models/m.pkl', 'w').write(open('../data/raw.csv').read() * (lib.X + 1))")
    kernel.sync()
    assert (project / "models/m.pkl").read_text() == "rawraw"
    assert "Sending data/raw.csv" in capfd.readouterr().err

    (project / "data/vast.bin").touch()
    os.truncate(project / "data/vast.bin", 4 * 2**30)
    with pytest.raises(raykernels.ExecutionTimeout):
        kernel.execute("open('../data/vast.bin')", timeout=0.5)
    assert value(kernel, "[name for name in os.listdir('../da' + 'ta') if name[0] != '.']") == ["raw.csv"]

    error = kernel.execute("open('vsc.rehto/atad/..'[::-1])").error
    assert "was not sent: in .gitignore" in error.evalue
    assert "was not sent: in .gitignore" in error.traceback[-1]
    stray = "open(os.path.join(os.pardir, os.pardir, 'stray.txt'), 'w').close()"
    assert "../../stray.txt was written outside" in kernel.execute(stray).stderr
    assert kernel.execute(stray).stderr == ""

    assert kernel.upload(project / "extra") == value(kernel, "os.path.abspath('extra')")
    assert Path(kernel.download("../data/raw.csv", folder / "copy.csv")).read_text() == "raw"
    with pytest.raises(raykernels.InvalidRequest, match="does not exist"):
        kernel.download("absent", folder)
    kernel.execute("unflushed = open('out.txt', 'w'); unflushed.write('x')")
    kernel.close()
    assert (folder / "out.txt").read_text() == "x"
    assert "may not have come back" not in capfd.readouterr().err


def test_what_a_kernel_writes_as_it_crashes_or_is_stopped_from_elsewhere_comes_back(blind, start_in, folder):
    kernel = start_in(name="ending")
    with pytest.raises(raykernels.KernelDied):
        kernel.execute("import os, pathlib; pathlib.Path('crash.txt').write_text('x'); os._exit(1)")
    assert (folder / "crash.txt").read_text() == "x"
    kernel.restart()
    kernel.execute("import atexit, pathlib; atexit.register(pathlib.Path('exit.txt').write_text, 'x')")
    assert "may not have come back" not in cli("stop", "ending", env=blind.env).stderr
    assert (folder / "exit.txt").read_text() == "x"


def test_a_kernel_keeps_its_files_between_a_node_that_has_the_folder_and_one_that_does_not(blind, folder, starter):
    if not blind.has_small:
        pytest.skip("needs a node that sees the folder")
    kernel = starter(workdir=folder, cluster=blind.address, label_selector={"name": "small"})
    assert value(kernel, "import os\nos.getcwd()") == str(folder)
    for node in ("head", "small"):
        kernel.resize(label_selector={"name": node})
        (folder / "data.csv").write_text(node)
        assert value(kernel, "open('data' + '.csv').read()") == node


def test_ignored_outputs_are_named_outlast_the_kernel_and_move_by_cp(blind, start_in, folder, capfd):
    content = random.Random(0).randbytes(5 * 2**20)
    # With this process's RAYKERNELS_HOME, which says whose mirror it is.
    where = {"env": {"RAYKERNELS_CLUSTER": blind.address}, "cwd": folder}
    (folder / ".gitignore").write_text("*.bin\ncheckpoints/\n")
    (folder / "weights.bin").write_bytes(content)
    kernel = start_in(name="train")
    assert value(kernel, "import os, shutil\nsorted(os.listdir())") == [
        ".raykernels-left-out",
        "data.csv",
        "helpers.py",
    ]
    assert "raykernels cp weights.bin train:weights.bin" in capfd.readouterr().err
    assert cli_json("cp", "weights.bin", "train:weights.bin", **where)["size"] == len(content)

    kernel.execute("os.mkdir('checkpoints'); shutil.copy('weights.bin', 'checkpoints/last.pt')").raise_for_error()
    refused = cli("cp", "train:../../../../elsewhere", ".", check=False, **where)
    assert refused.returncode == 1 and "outside the kernel's working directory" in refused.stderr
    kernel.close()
    assert len(re.findall(r"checkpoints(, weights.bin)? \(in .gitignore\)", capfd.readouterr().err)) == 1
    assert not (folder / "checkpoints").exists()
    assert "Copied 1 file (5 MiB)" in cli("cp", "train:checkpoints", "checkpoints", **where).stdout
    assert (folder / "checkpoints/last.pt").read_bytes() == content


def test_a_detached_kernel_has_its_files_when_the_command_returns(blind, folder):
    cli("start", "--name", "lasting", "--workdir", folder, *ON_HEAD, env=blind.env)
    kernel = raykernels.get("lasting", cluster=blind.address)
    try:
        assert value(kernel, "open('data.csv').read(3)") == "a,b"
        kernel.execute("open('result.txt', 'w').close()")
        assert "raykernels cp lasting:/" in cli("stop", "lasting", env=blind.env).stderr
    finally:
        kernel.close()


def test_a_folder_that_the_node_shares_is_used_as_it_is_and_a_healthy_node_gives_no_warning(
    ward, starter, tmp_path, capfd
):
    kernel = starter(workdir=tmp_path, cluster=ward.address, label_selector={"name": "head"})
    assert Path(value(kernel, "import os\nos.getcwd()")) == tmp_path.resolve()
    assert os.listdir(tmp_path) == []
    assert "object store" not in capfd.readouterr().err
