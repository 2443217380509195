"""Windows as a client: a Windows Python without Ray, under Wine. `make test-windows` runs this."""

import json
import os
import random
import re
import subprocess
import textwrap
import threading
from pathlib import Path

import pytest
from ingress import cluster_with_jobs, ingress
from support import until

TESTS = Path(__file__).parents[1]
INTERPRETER = """
import contextlib, io, json, os, subprocess, sys, traceback
import _winapi, raykernels
del _winapi.CopyFile2  # Wine 8 lacks it, and shutil can do without
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

def cli(*arguments, **options):
    command = [sys.executable, "-m", "raykernels", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **{"input": "", **options})
    return done.returncode, done.stdout + done.stderr

for line in sys.stdin:
    *before, last = json.loads(line).splitlines()
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        try:
            exec("\\n".join(before))
            answer = False, eval(last)
        except BaseException:
            answer = True, traceback.format_exc()
    print(json.dumps([*answer, said.getvalue()], default=str), file=answers, flush=True)
"""


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


class Windows:
    """One Python on Windows. Call it with code, for the value of its last line. `said` has all that it printed."""

    def __init__(self, process):
        self._process, self.said = process, ""

    def __call__(self, code):
        print(json.dumps(textwrap.dedent(code).strip()), file=self._process.stdin, flush=True)
        failed, answer, said = json.loads(self._process.stdout.readline())
        self.said += said
        assert not failed, answer
        return answer


@pytest.fixture(scope="module")
def site():
    with cluster_with_jobs(4) as site:
        yield site


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Windows, before it knows any cluster."""
    folder = tmp_path_factory.mktemp("windows")
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "LANG": "C.UTF-8", "WINEPREFIX": str(folder / "wine")}
    # Wine 8 aborts a program that queries WMI (wbemprox), as the module `platform` does unless WMI is missing.
    env |= {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml,wbemprox,winemenubuilder.exe,winedbg.exe="}
    env["PYTHONPATH"] = f"{on_windows(TESTS.parent)};{on_windows(TESTS / 'support')}"
    command = ["wine", f"{os.environ['RAYKERNELS_TEST_WINDOWS']}/python.exe", "-c", INTERPRETER]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=env, cwd=folder) as process:
        # Wine's Python needs pipes for its streams.
        threading.Thread(target=lambda: [print(line, end="") for line in process.stderr], daemon=True).start()
        try:
            yield Windows(process)
        finally:
            subprocess.run(["wineserver", "--kill"], env=env)  # which ends the programs of this prefix alone


@pytest.fixture(scope="module")
def windows(bare, site):
    """Windows, once it has put the service up through an ingress."""
    with ingress(site) as url:
        certificate = on_windows(site.folder / "certificate.pem")
        variables = {"RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"], "SSL_CERT_FILE": certificate}
        status, said = bare(f"os.environ.update({variables})\ncli('up', '--address', '{url}/#/overview')")
        assert status == 0, said
        yield bare


@pytest.fixture
def project(windows, tmp_path):
    """A folder that is mirrored to `kernel`."""
    windows(f"kernel = raykernels.start(workdir={on_windows(tmp_path)!r})\n0")
    windows.said = ""
    yield tmp_path
    windows("kernel.close()")


def cell(windows, code):
    stdout, stderr = windows(f"r = kernel.execute({code!r}, timeout=90).raise_for_error()\nr.stdout, r.stderr")
    windows.said += stderr
    return stdout.strip()


def test_this_is_windows_without_ray(bare):
    assert bare("import importlib.util\nsys.platform, importlib.util.find_spec('ray')") == ["win32", None]


def test_all_that_a_client_runs_can_be_imported(bare):
    package = TESTS.parent / "raykernels"
    folders = ("cli", "client", "jupyter", "kuberay", "sync", "wire")
    files = [file for name in folders for file in (package / name).rglob("[!_]*.py")]
    files.remove(package / "sync/service.py")  # a node's
    for name in ("notebooks", "runner", "unattended"):  # they need nbformat, which needs a library that Wine 8 lacks
        files.remove(package / f"jupyter/{name}.py")
    names = [".".join(file.relative_to(TESTS.parent).with_suffix("").parts) for file in files]
    assert bare(f"len([__import__(name) for name in {names}])") > 40


def test_without_a_cluster_it_says_what_to_do(bare):
    status, said = bare("cli('start')")
    assert status == 1
    assert "cannot run on Windows" in said
    assert "Starting" not in said


def test_a_user_logs_in_and_uses_the_api(windows):
    created = json.loads(windows("cli('token', 'create', 'alice', '--json')")[1])
    status, said = windows(f"cli('login', '--name', 'alice', input={created['token']!r} + '\\n')")
    assert status == 0, said
    code = """
        with raykernels.start(cluster="alice") as own:
            own.push(numbers=[1, 2])
            own.execute("numbers.append(3)")
            found = own.pull("numbers"), own.info().namespace
        found
    """
    assert windows(code) == [[1, 2, 3], "alice"]


def test_ctrl_c_interrupts_a_cell(windows, project):
    code = """
        import signal
        try:
            kernel.execute("import time; print('sleeping', flush=True); time.sleep(600)", on_output=lambda _: signal.raise_signal(signal.SIGINT))
        except KeyboardInterrupt:
            pass
        kernel.execute("6 * 7", timeout=30).text
    """  # noqa: E501
    assert windows(code) == "42"


def test_a_kernelspec_runs_by_argv_is_interrupted_and_restarts(windows):
    code = """
        from kernelspecs import install, messages_until_idle, run, running, text_of
        with running(install("remote", "argv")) as (manager, client):
            found = [run(client, "import sys; x = 1; print(sys.platform)")]
            request = client.execute("import time; print('sleeping', flush=True); time.sleep(600)", stop_on_error=False)
            while client.get_iopub_msg(timeout=60)["msg_type"] != "stream":
                pass
            manager.interrupt_kernel()
            found.append(text_of(messages_until_idle(client, request)))
            manager.restart_kernel()
            client.wait_for_ready(60)
            found.append(run(client, "print('x' in dir())"))
        found
    """
    # A note about the two Pythons' versions may come before any of them.
    assert [re.sub(r"\[raykernels].*\n", "", text) for text in windows(code)] == [
        "linux\n",
        "KeyboardInterrupt: ",
        "False\n",
    ]


def test_a_program_that_is_killed_with_its_descendants_frees_its_kernel(windows):
    program = "import raykernels; k = raykernels.start(name='doomed', grace=600); print(flush=True); input()"
    windows(f"""
        import psutil
        doomed = subprocess.Popen([sys.executable, "-c", {program!r}], stdin=-1, stdout=-1, stderr=-1)
        doomed.stdout.readline()
    """)
    until(lambda: windows("len(psutil.Process(doomed.pid).children(recursive=True))") == 0)
    windows("doomed.kill()")
    until(lambda: "doomed" not in windows("[info.name for info in raykernels.list_kernels()]"))


def test_large_files_and_line_ends_travel_unchanged_both_ways(windows, project):
    large, text = random.Random(0).randbytes(3 * 2**20), b"one\r\ntwo\n\x1a\r"
    for name, data in {"large.bat": large, "lines.txt": text, "hidden.txt": b""}.items():
        (project / name).write_bytes(data)
    (project / ".raykernelsignore").write_bytes(b"\xef\xbb\xbfhidden.txt\r\n")
    copy = "import os, shutil\nfor name in os.listdir(): shutil.copy(name, f'copy-{name}')"
    assert cell(windows, f"{copy}\nprint(os.path.samefile('.', {str(project)!r}))") == "False"
    windows("kernel.sync()")
    assert (project / "copy-large.bat").read_bytes() == large
    assert (project / "copy-lines.txt").read_bytes() == text
    assert not (project / "copy-hidden.txt").exists()
    cell(windows, "with open('large.bat', 'ab') as file: file.write(b'more')")
    windows("kernel.sync()")
    assert (project / "large.bat").read_bytes() == large + b"more"
    assert "Could not sync" not in windows.said


def test_names_that_differ_only_in_case_overwrite_nothing(windows, project):
    (project / "Data.csv").write_text("mine")
    (project / "Plots").mkdir()
    cell(windows, "!echo theirs > data.csv; mkdir plots; echo plot > plots/a.png")
    with pytest.raises(AssertionError, match="cannot tell"):
        windows("kernel.sync()")
    assert {str(path.relative_to(project)) for path in project.rglob("*")} == {"Data.csv", "Plots"}
    assert (project / "Data.csv").read_text() == "mine"
    assert cell(windows, "!cat Data.csv data.csv plots/a.png").split() == ["minetheirs", "plot"]
    assert "cannot tell 'data.csv' from 'Data.csv'" in windows.said


def test_a_rename_that_changes_only_the_case_is_followed(windows, project):
    (project / "notes.txt").write_text("kept")
    assert cell(windows, "!ls") == "notes.txt"
    (project / "notes.txt").rename(project / "Notes.txt")
    assert cell(windows, "!ls") == "Notes.txt"
    cell(windows, "!mv Notes.txt NOTES.txt")
    windows("kernel.sync()")
    assert [path.name for path in project.glob("*.txt")] == ["NOTES.txt"]


def test_names_that_windows_forbids_stay_on_the_node_and_are_named(windows, project):
    forbidden = ["12:30.log", "aux.txt", "dot.", "what?"]
    cell(windows, f"for name in {[*forbidden, 'dot']}: open(name, 'w').close()")
    with pytest.raises(AssertionError, match="Windows does not allow"):
        windows("kernel.sync()")
    assert os.listdir(project) == ["dot"]
    assert cell(windows, "import os; print(sorted(set(os.listdir()) - {'dot'}))") == str(forbidden)
    assert "Windows does not allow the name" in windows.said


def test_a_kubeconfig_with_inline_certificates(windows, site):
    code = f"""
        import base64, pathlib
        from raykernels.kuberay.server import Server
        folder = pathlib.Path({on_windows(site.folder)!r})
        certificate, key = (base64.b64encode((folder / f"{{n}}.pem").read_bytes()).decode() for n in ("certificate", "key"))
        cluster = {{"server": "https://127.0.0.1:1", "certificate-authority-data": certificate}}
        user = {{"client-certificate-data": certificate, "client-key-data": key}}
        entries = {{"cluster": cluster, "user": user, "context": {{"cluster": "a", "user": "a"}}}}
        config = {{f"{{kind}}s": [{{"name": "a", kind: entry}}] for kind, entry in entries.items()}}
        pathlib.Path("kubeconfig").write_text(json.dumps(config))
        os.environ["KUBECONFIG"] = "kubeconfig"
        Server("ray", "a").address
    """  # noqa: E501
    assert windows(code) == "https://127.0.0.1:1"


def test_down(windows, site):
    status, said = windows("cli('down', '--force')")
    assert status == 0, said
    assert site.ray("ray.util.list_named_actors(all_namespaces=True)") == []
