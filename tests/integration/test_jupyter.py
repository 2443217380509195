"""Kernelspecs, through the provisioner and through their argv alone."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import jupyter_kernel_test
import nbformat
import pytest
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from kernelspecs import WAYS, install, messages_until_idle, run, running, text_of
from support import alive, cli, python, until

import raykernels
from raykernels.client.bridge.sockets import WIDGETS_QUIET


class Conformance(jupyter_kernel_test.KernelTests):
    __test__ = False
    language_name, file_extension = "python", ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('test', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello, world')", "def f(x):\n  return x*2\n\n\n")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x*2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise"
    code_execute_result = (
        {"code": "1+2+3", "result": "6"},
        {"code": "[n*n for n in range(1, 4)]", "result": "[1, 4, 9]"},
    )
    code_display_data = (
        {"code": "from IPython.display import HTML; display(HTML('<b>test</b>'))", "mime": "text/html"},
    )
    code_history_pattern = "1?2*"
    supported_history_operations = ("tail", "search")  # for "range", IPython itself numbers the session 0
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


@pytest.fixture(scope="module")
def specs(cluster):
    for way in WAYS:
        install(way, way, "--checkpoints")


@pytest.mark.usefixtures("specs")
class TestProvisionerConforms(Conformance):
    __test__, kernel_name = True, "provisioner"


@pytest.mark.usefixtures("specs")
class TestArgvConforms(Conformance):
    __test__, kernel_name = True, "argv"


@pytest.fixture(scope="module", params=WAYS)
def jupyter(request, specs, tmp_path_factory):
    with running(request.param, cwd=str(tmp_path_factory.mktemp("notebooks"))) as both:
        yield both


def test_it_runs_on_ray_in_the_notebooks_folder(jupyter):
    manager, client = jupyter
    pid, cwd = run(client, "import os; print(os.getpid(), os.getcwd())").split()
    assert int(pid) in [info.pid for info in raykernels.list_kernels() if info.actor_name]
    assert cwd == manager._launch_args["cwd"]


def test_input(jupyter):
    client = jupyter[1]
    request = client.execute("print('got', input('name? '))", allow_stdin=True)
    assert client.get_stdin_msg(timeout=60)["content"]["prompt"] == "name? "
    client.input("Ünï")
    assert text_of(messages_until_idle(client, request)) == "got Ünï\n"


def test_binary_buffers_both_ways(jupyter):
    client, data = jupyter[1], random.Random(0).randbytes(6 * 2**20)
    target = "lambda c, m: c.send({}, buffers=[bytes(m['buffers'][0])[::-1], b''])"
    run(client, f"import comm; comm.get_comm_manager().register_target('mirror', {target})")
    content = {"comm_id": "c", "target_name": "mirror", "data": {}}
    sent = client.session.send(client.shell_channel.socket, "comm_open", content, buffers=[data])
    [answer] = [m for m in messages_until_idle(client, sent["header"]["msg_id"]) if m["msg_type"] == "comm_msg"]
    assert [bytes(buffer) for buffer in answer["buffers"]] == [data[::-1], b""]


def test_output_of_subprocesses_and_forks(jupyter):
    code = "import multiprocessing as m, os\nos.system('echo shell')\n"
    code += (
        "p = m.get_context('fork').Process(target=print, args=['fork'], kwargs={'flush': True}); p.start(); p.join()"
    )
    client, seen = jupyter[1], []
    client.execute(code)
    until(lambda: seen.append(client.get_iopub_msg(timeout=60)) or {*text_of(seen).split()} >= {"shell", "fork"})


def test_several_clients_at_once(jupyter):
    manager, first = jupyter
    second = manager.client(session=manager.session.clone())
    second.session.session = "second"
    second.session.bsession = b"second"
    second.start_channels()
    try:
        second.wait_for_ready(60)
        request = first.execute("print('for everyone')")
        assert text_of(messages_until_idle(second, request)) == "for everyone\n"
        assert run(second, "print(2)") == "2\n" and not second.shell_channel.msg_ready()
    finally:
        second.stop_channels()


def control(client, msg_type, content):
    client.control_channel.send(request := client.session.msg(msg_type, content))
    while (reply := client.get_control_msg(timeout=60))["parent_header"]["msg_id"] != request["header"]["msg_id"]:
        pass
    return reply["content"]


def test_a_subshell_runs_beside_a_cell(jupyter):
    client = jupyter[1]
    run(client, "import threading; gate = threading.Event()")
    blocked = client.execute("gate.wait(); print('released')")
    request = client.session.msg("execute_request", {"code": "gate.set()", "silent": False})
    request["header"]["subshell_id"] = subshell = control(client, "create_subshell_request", {})["subshell_id"]
    client.shell_channel.send(request)
    assert text_of(messages_until_idle(client, blocked)) == "released\n"
    control(client, "delete_subshell_request", {"subshell_id": subshell})


def test_the_debugger_stops_at_a_breakpoint(jupyter):
    manager, client = jupyter
    numbers, code = iter(range(1, 99)), "def f(a):\n    b = a + 1\n    return b\nprint(f(41))"

    def debug(command, **arguments):
        reply = control(
            client,
            "debug_request",
            {"type": "request", "seq": next(numbers), "command": command, "arguments": arguments},
        )
        assert reply["success"], reply
        return reply.get("body")

    debug("initialize", clientID="test", adapterID="python", pathFormat="path", linesStartAt1=True)
    debug("attach")
    debug("setBreakpoints", source={"path": debug("dumpCell", code=code)["sourcePath"]}, breakpoints=[{"line": 3}])
    debug("configurationDone")
    request = client.execute(code)
    stopped = until(lambda: (m := client.get_iopub_msg(timeout=60))["content"].get("event") == "stopped" and m)
    thread = stopped["content"]["body"]["threadId"]
    frame = debug("stackTrace", threadId=thread)["stackFrames"][0]["id"]
    assert debug("evaluate", expression="b", frameId=frame)["result"] == "42"
    debug("continue", threadId=thread)
    assert text_of(messages_until_idle(client, request)) == "42\n"
    manager.restart_kernel()
    client.wait_for_ready(60)


def test_interrupt_and_restart_on_the_same_ports(jupyter):
    manager, client = jupyter
    request = client.execute("import time; x = 1; print('go', flush=True); time.sleep(600)", stop_on_error=False)
    until(lambda: client.get_iopub_msg(timeout=60)["content"].get("text") == "go\n")
    manager.interrupt_kernel()
    assert "KeyboardInterrupt" in text_of(messages_until_idle(client, request))
    for now in (False, True):
        ports, pid = manager.ports, int(run(client, "import os; print(os.getpid())"))
        manager.restart_kernel(now=now)
        client.wait_for_ready(60)
        assert (run(client, "print('x' in dir())"), manager.ports) == ("False\n", ports)
        until(lambda pid=pid: not alive(pid))


def test_the_user_is_told_why_it_died(jupyter):
    manager, client = jupyter
    manager.restart_kernel(now=True)  # A kernel that has run a cell would be recovered, and Jupyter not told.
    client.wait_for_ready(60)
    assert "killed by SIGKILL" in run(client, "import os; os.kill(os.getpid(), 9)")
    until(lambda: not manager.is_alive())
    manager.restart_kernel(now=True)
    client.wait_for_ready(60)
    assert run(client, "print(1)") == "1\n"


@pytest.mark.parametrize("way", WAYS)
def test_a_wait_shows_in_the_notebook(start, way):
    holder = start({"widget": 2})
    with running(install("waiter", way, "--resource=widget=1", "--namespace=waiter")) as (_, client):
        request = client.execute("print('ran')")
        until(lambda: "Waiting for CPU=1, widget=1" in client.get_iopub_msg(timeout=60)["content"].get("text", ""))
        holder.close()
        assert text_of(messages_until_idle(client, request)).endswith("ran\n")
    assert raykernels.list_kernels("waiter") == []


def test_jupyters_restart_does_not_undo_a_stop(cluster):
    with running(install("stopped", "provisioner", "--name=stopped", "--namespace=stopped")) as (manager, client):
        raykernels.get("stopped", "stopped").close()
        until(lambda: not manager.is_alive())
        manager.restart_kernel(now=True)
        client.wait_for_ready(60)
        assert raykernels.list_kernels("stopped") == []
        assert run(client, "print(1)").endswith("it was closed. This is a new one.\n1\n")


def test_what_can_never_fit_fails_the_launch(cluster):
    with pytest.raises(raykernels.Infeasible, match="GPU=9"):
        KernelManager(kernel_name=install("huge", "provisioner", "--gpus=9")).start_kernel()


@pytest.mark.parametrize("way", WAYS)
def test_only_named_variables_travel_and_one_precedence_holds(cluster, monkeypatch, way):
    monkeypatch.setenv("SERVER_SECRET", "private")
    monkeypatch.setenv("NAMED", "at launch")
    runtime_env = json.dumps({"env_vars": {"DISPUTED": "runtime_env", "FIXED": "runtime_env"}})
    options = ["--profile=small", "--cpus=0.25", "--env=NAMED", "--env=FIXED=a $b", f"--runtime-env={runtime_env}"]
    with running(install("env", way, *options, "--namespace=env")) as (manager, client):
        code = (
            "import os; print([os.environ.get(n) for n in 'SERVER_SECRET NAMED FIXED DISPUTED FROM_PROFILE'.split()])"
        )
        assert run(client, code) == "[None, 'at launch', 'a $b', 'runtime_env', 'profile']\n"
        assert raykernels.list_kernels("env")[0].resources == {"CPU": 0.25, "memory": 2**29}
        assert "a $b" not in " ".join(manager.kernel_spec.argv)


def test_required_encryption(specs):
    manager = KernelManager(kernel_name="provisioner", transport_encryption="required")
    with running(manager) as (_, client):
        assert client.curve_publickey and run(client, "print(1)") == "1\n"


@contextlib.contextmanager
def as_an_editor(name, tmp_path):
    """VS Code drops `-f FILE`, and appends arguments of its own."""
    argv = KernelManager(kernel_name=name).kernel_spec.argv[:-2]
    file, _ = write_connection_file(str(tmp_path / "connection.json"), ip="127.0.0.1", key=b"theirs")
    with subprocess.Popen([*argv, f"--f={file}", "--debug"]) as process:
        client = BlockingKernelClient(connection_file=file)
        client.load_connection_file()
        client.start_channels(hb=False)
        try:
            client.kernel_info(reply=True, timeout=60)
            client.wait_for_ready(60)
            yield process, client
        finally:
            client.stop_channels()
            process.kill()


def test_a_killed_editor_lets_the_cell_finish_and_then_frees_the_kernel(cluster, tmp_path):
    gate, done = tmp_path / "gate", tmp_path / "done"
    with as_an_editor(install("editor", "argv", "--namespace=editor"), tmp_path) as (process, client):
        client.execute(
            f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\nopen({str(done)!r}, 'w')"
        )
        until(lambda: raykernels.list_kernels("editor")[0].state == "busy")
        process.send_signal(signal.SIGKILL)
    name = raykernels.list_kernels("editor")[0].name
    until(lambda: "owner has exited" in cli("explain", name, "--namespace=editor").stdout)
    gate.touch()
    until(lambda: not raykernels.list_kernels("editor"))
    assert done.exists()


@pytest.mark.parametrize("way", WAYS)
def test_a_detached_kernel_comes_back_in_the_middle_of_its_cell(cluster, tmp_path, way):
    name, gate = install("lasting", way, "--detached", "--name=lasting", "--env=MODE"), tmp_path / "gate"
    env = {**os.environ, "MODE": "old"}
    code = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\nfinished = True"
    with running(name, env=env) as (_, client):
        client.execute(code)
        until(lambda: [info for info in raykernels.list_kernels() if (info.name, info.state) == ("lasting", "busy")])
    try:
        with running(name, env=env) as (manager, client):
            gate.touch()
            assert run(client, "print(finished)") == "True\n"
            manager.update_env(env={"MODE": "new"})
            manager.restart_kernel()
            client.wait_for_ready(60)
            assert run(client, "print('finished' in dir())") == "False\n"
            assert run(client, "import os; print(os.environ['MODE'])") == "new\n"
    finally:
        raykernels.get("lasting").close()


def test_a_widget_cells_reply_waits_until_the_client_has_answered_its_output(specs):
    """nbclient misses a reply that arrives while it is sending."""
    with running("provisioner") as (_, client):
        run(client, "import comm; c = comm.create_comm(target_name='t')")
        for _ in range(5):
            began = time.monotonic()
            client.execute("c.send({})", reply=True, timeout=60)
            assert time.monotonic() - began >= WIDGETS_QUIET


def test_papermill_and_run(specs, tmp_path):
    cells = [nbformat.v4.new_code_cell(code) for code in ("print(open('beside.txt').read())", "1 / 0")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), source := tmp_path / "in.ipynb")
    (tmp_path / "beside.txt").write_text("found")
    done = cli("run", source, "-o", tmp_path / "run.ipynb", check=False)
    assert done.returncode == 1 and "found" in done.stdout and "ZeroDivisionError" in done.stderr
    command = [sys.executable, "-m", "papermill", "-k", "provisioner", "-l", "python", "in.ipynb", "papermill.ipynb"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    for saved in ("run.ipynb", "papermill.ipynb"):
        outputs = [cell.outputs[0] for cell in nbformat.read(tmp_path / saved, 4).cells if cell.cell_type == "code"]
        assert (outputs[0].text, outputs[1].ename) == ("found\n", "ZeroDivisionError")


@pytest.mark.parametrize(
    "notebook", sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)
def test_our_notebooks_run(cluster, notebook, tmp_path):
    (copy := tmp_path / notebook.name).write_bytes(notebook.read_bytes())
    cli("run", copy, "--namespace=notebooks", "-o", copy)
    assert any(cell.get("outputs") for cell in nbformat.read(copy, 4).cells)
    until(lambda: not raykernels.list_kernels("notebooks"))


def test_a_kernelspec_has_pythons_logo_and_does_not_say_its_name_twice():
    spec = KernelSpecManager().get_kernel_spec(install("small", "provisioner", "--profile=small"))
    assert spec.display_name == "small (Ray)" and Path(spec.resource_dir, "logo-svg.svg").exists()


def test_another_language(start):
    python("from bash_kernel.install import main; main(['--user'])")
    bash = start(kernel_name="bash", env={"WHO": "bash"})
    assert bash.execute("echo $WHO $((6 * 7))", timeout=60).stdout.strip() == "bash 42"
    with pytest.raises(raykernels.ExecutionTimeout):
        bash.execute("sleep 600", timeout=1)
    with pytest.raises(raykernels.StateLoss):
        bash.hibernate()
    bash.restart()
    assert bash.execute("echo again", timeout=60).stdout.strip() == "again"
