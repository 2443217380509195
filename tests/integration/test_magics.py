"""The magics, in a real local kernel that drives real Ray kernels, and inside a Ray kernel."""

from __future__ import annotations

import contextlib
import re
import subprocess
import sys
import uuid

import pytest
from local_kernel import TIMEOUT, LocalKernel, text_of
from support import until

import raykernels

COMMANDS = [
    *("start", "ls", "use", "status", "stop", "restart", "resize", "hibernate", "retry"),
    *("checkpoint", "checkpoints", "restore", "undo", "detach", "push", "pull", "forward", "logs", "doctor"),
]
LOAD = "%load_ext raykernels"
# Python can miss a signal that comes just as one long sleep begins.
FOREVER = "[__import__('time').sleep(0.02) for _ in range(50_000)]"


@pytest.fixture(scope="module")
def notebook(cluster, tmp_path_factory):
    """A notebook whose current kernel is called `main`."""
    env = {"RAYKERNELS_NAMESPACE": "magics"}
    with contextlib.closing(LocalKernel(tmp_path_factory.mktemp("notebook"), LOAD, env)) as notebook:
        assert "No kernel is chosen" in refusal(notebook, "%%raykernel\n1")
        notebook.run("%raykernel start main --cpus 0.1")
        yield notebook
        notebook.run("%raykernel stop main")


def refusal(notebook, code):
    """The one line with which a cell fails."""
    reply, messages = notebook.execute(code)
    text = text_of(messages)
    assert reply["status"] == "error" and not of_type(messages, "error") and "\n" not in text, text
    return text


def of_type(messages, *kinds):
    return [message for message in messages if message["msg_type"] in kinds]


def plain(traceback):
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(traceback))


def read_until(notebook, condition):
    messages = [notebook.client.get_iopub_msg(timeout=TIMEOUT)]
    while not condition(messages[-1]):
        messages.append(notebook.client.get_iopub_msg(timeout=TIMEOUT))
    return messages


def says(text):
    return lambda message: text in message["content"].get("text", "")


def reply_to(notebook, msg_id):
    while (reply := notebook.client.get_shell_msg(timeout=TIMEOUT))["parent_header"]["msg_id"] != msg_id:
        pass
    return reply["content"]


def test_loading_imports_next_to_nothing():
    code = (
        "import sys, IPython; shell = IPython.InteractiveShell(); before = set(sys.modules); "
        "shell.run_line_magic('load_ext', 'raykernels'); print(*sorted(set(sys.modules) - before))"
    )
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in imported if not name.startswith("IPython")] == [
        "raykernels",
        "raykernels.compat",
        "raykernels.jupyter",
        "raykernels.jupyter.magics",
    ]


def test_help(notebook):
    assert re.findall(r"^  (\w+) ", notebook.run("%raykernel").partition("Commands:")[2], re.M) == COMMANDS
    assert "--gpus" in notebook.run("%raykernel resize --help") and "-o" in notebook.run("%%raykernel -h\n1")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%raykernel stat", "No such command 'stat'"),
        ("%raykernel start --gpu 1", "--gpus"),
        ("%raykernel start --memory lots", "'lots'"),
        ("%raykernel start --gpus 99", "GPU=99"),
        ("%raykernel start 'open", "No closing quotation"),
        ("%raykernel start a --name b", "two names"),
        ("%raykernel use nobody  # it's not there", "'nobody'"),
        ("%raykernel resize", "Say what to change"),
        ("%raykernel push absent", "no variable 'absent'"),
        ("%raykernel pull absent", "no variable 'absent'"),
        ("%raykernel forward 99999", "99999"),
        ("%%raykernel -o a.b\nprint('never runs')", "'a.b'"),
    ],
)
def test_errors_are_one_line(notebook, code, expected):
    assert expected in refusal(notebook, code)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%raykernel re", {"restart", "resize", "restore", "retry"}),
        ("%raykernel resize --g", {"--gpus"}),
        ("%raykernel use ma", {"main"}),
        ("%raykernel push zeb", {"zebra"}),
        ("%%raykernel ma", {"main"}),
        ("%%raykernel -i zeb", {"zebra"}),
    ],
)
def test_completion(notebook, line, expected):
    notebook.run("zebra = 1")
    reply = notebook.client.complete(line, reply=True, timeout=TIMEOUT)["content"]
    assert {(line[: reply["cursor_start"]] + match).split()[-1] for match in reply["matches"]} == expected


def test_a_cell_runs_there_with_the_notebooks_files_and_variables(notebook):
    (notebook.folder / "data.txt").write_text("3")
    notebook.run("import os; a, b = 1, 2")
    cell = (
        "%%raykernel -i a,b -o total -o pid\npid = __import__('os').getpid()"
        "\ntotal = a + b + int(open('data.txt').read())"
    )
    reply, messages = notebook.execute(f"{cell}\nprint('hi'); total")
    (result,) = of_type(messages, "execute_result")
    assert text_of(messages) == "hi\n6" and result["content"]["execution_count"] == reply["execution_count"]
    assert notebook.run("total, pid == os.getpid()") == "(6, False)"


def test_output_and_traceback_both_show_and_run_all_stops(notebook):
    """ipyparallel#661"""
    code = "%%raykernel -o never\nnever = 1; print('before')\ndef f(): return 1 / 0\nf()"
    failing = notebook.client.execute(code, stop_on_error=True)
    following = notebook.client.execute("print('after')")
    messages = read_until(notebook, lambda message: message["parent_header"].get("msg_id") == following)
    stream, error = of_type(messages, "stream", "error")
    assert stream["content"]["text"] == "before\n"
    reply = reply_to(notebook, failing)
    for content in (error["content"], reply):
        assert (content["ename"], content["evalue"]) == ("ZeroDivisionError", "division by zero")
        assert "def f(): return 1 / 0" in plain(content["traceback"]) and "raykernel" not in plain(content["traceback"])
    assert reply_to(notebook, following)["status"] == "aborted"
    until(lambda: notebook.execute("")[0]["status"] == "ok")
    assert notebook.run("'never' in globals()") == "False"


def test_plots_updates_and_help(notebook):
    reply, messages = notebook.execute(
        "%%raykernel\nimport matplotlib.pyplot as plt; from IPython.display import clear_output\n"
        "clear_output(wait=True); handle = display(1, display_id=True); handle.update(2)\n"
        "plt.plot([1]); plt.show()\nlen?"
    )
    clear, shown, update, plot = of_type(messages, "clear_output", "display_data", "update_display_data")
    assert clear["content"]["wait"] and shown["content"]["transient"] == update["content"]["transient"] != {}
    assert update["msg_type"] == "update_display_data" and "image/png" in plot["content"]["data"]
    assert "number of items" in reply["payload"][0]["data"]["text/plain"]


def test_capture(notebook):
    assert notebook.run("%%capture got\n%%raykernel\nprint('out'); display(7)") == ""
    assert notebook.run("got.stdout, got.outputs[0].data") == "('out\\n', {'text/plain': '7'})"


def test_a_thread_prints_under_its_cell_after_that_has_ended(notebook, tmp_path):
    go = str(tmp_path / "go")
    cell = notebook.client.execute(
        f"%%raykernel\nimport os, threading, time\ndef later():\n    while not os.path.exists({go!r}):"
        " time.sleep(0.01)\n    print('late', flush=True)\nthreading.Thread(target=later).start()"
    )
    assert reply_to(notebook, cell)["status"] == "ok"
    (tmp_path / "go").touch()
    assert read_until(notebook, says("late"))[-1]["parent_header"]["msg_id"] == cell


def test_input(notebook):
    asked = []

    def answer(message):
        asked.append((message["content"]["prompt"], message["content"]["password"]))
        notebook.client.input(f"answer {len(asked)}")

    code = "%%raykernel\nimport getpass; input('Name? '), getpass.getpass('Word? ')"
    assert notebook.run(code, allow_stdin=True, stdin_hook=answer) == "('answer 1', 'answer 2')"
    assert asked == [("Name? ", False), ("Word? ", True)]
    assert notebook.execute(code, allow_stdin=False)[0]["ename"] == "StdinNotImplementedError"


@pytest.mark.parametrize("waiting", [FOREVER, "input()"], ids=["working", "asking"])
def test_output_is_live_and_an_interrupt_reaches_the_cell(notebook, waiting):
    cell = notebook.client.execute(f"%%raykernel\nkept = 5; print('working', flush=True); {waiting}", allow_stdin=True)
    read_until(notebook, says("working"))
    if waiting == "input()":
        notebook.client.get_stdin_msg(timeout=TIMEOUT)
    notebook.manager.interrupt_kernel()
    reply = reply_to(notebook, cell)
    assert reply["ename"] == "KeyboardInterrupt" and "kept = 5" in plain(reply["traceback"])
    assert notebook.run("%%raykernel\nkept") == "5"


def test_a_second_interrupt_leaves_a_stubborn_cell_running(notebook):
    cell = notebook.client.execute(
        "%%raykernel\nfor word in ('first', 'second'):\n"
        f"    try: print(word, flush=True); {FOREVER}\n    except KeyboardInterrupt: pass\nprint('done')"
    )
    for word in ("first", "second"):
        read_until(notebook, says(word))
        notebook.manager.interrupt_kernel()
    assert reply_to(notebook, cell)["ename"] == "KeyboardInterrupt"
    with raykernels.get("main", "magics") as kernel:
        kernel.interrupt()
        assert read_until(notebook, says("done"))[-1]["parent_header"]["msg_id"] == cell


def test_a_widget_works_both_ways(notebook):
    _, messages = notebook.execute(
        "%%raykernel\nimport ipywidgets as w\nimage, out = w.Image(value=b'\\x00\\xff'), w.Output()\n"
        "@out.capture()\ndef changed(change): print(bytes(change.new)); 1 / 0\nimage.observe(changed, 'value')"
    )
    opened = {m["content"]["data"]["state"]["_model_name"]: m for m in of_type(messages, "comm_open")}
    assert bytes(opened["ImageModel"]["buffers"][0]) == b"\x00\xff"
    comm_id, session = opened["ImageModel"]["content"]["comm_id"], notebook.client.session
    data = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
    sent = session.send(
        notebook.client.shell_channel.socket, "comm_msg", {"comm_id": comm_id, "data": data}, buffers=[b"\xfe"]
    )
    messages = read_until(notebook, lambda message: message["content"].get("execution_state") == "idle")
    assert {message["parent_header"]["msg_id"] for message in messages} == {sent["msg_id"]}
    states = [message["content"]["data"]["state"] for message in of_type(messages, "comm_msg")]
    assert [state["msg_id"] for state in states if "msg_id" in state] == [sent["msg_id"], ""]
    assert text_of(messages) == "b'\\xfe'" and of_type(messages, "error")[0]["content"]["ename"] == "ZeroDivisionError"
    _, messages = notebook.execute("%raykernel restart")
    assert comm_id in {message["content"]["comm_id"] for message in of_type(messages, "comm_close")}
    assert notebook.run("%%raykernel\n'image' in globals()") == "False"


def test_a_large_transfer_shows_a_bar_and_a_small_one_does_not(notebook):
    assert notebook.run("big, small = bytes(2**24), 1\n%raykernel push small") == ""
    for command in ("push", "pull"):
        first, *_, last = of_type(
            notebook.execute(f"%raykernel {command} big")[1], "display_data", "update_display_data"
        )
        assert "<progress" in first["content"]["data"]["text/html"] and last["msg_type"] == "update_display_data"
        assert last["content"]["data"]["text/plain"].endswith("big: 16 MiB of 16 MiB")


def test_status_ls_logs_forward_and_doctor(notebook):
    assert re.search(r"Grant +CPU=0.1\n", notebook.run("%raykernel status"))
    assert re.search(r"\nmain +magics ", notebook.run("%raykernel ls"))
    notebook.run(
        "%%raykernel -o port\nimport http.server as h, threading\nserver = h.HTTPServer(('127.0.0.1', 0), "
        "h.SimpleHTTPRequestHandler); port = server.server_port; print('serving')\n"
        "threading.Thread(target=server.handle_request).start()"
    )
    assert notebook.run("%raykernel logs -n 1").endswith("start()\nserving")
    get = "address = %raykernel forward $port\nimport http.client; c = http.client.HTTPConnection(address)"
    assert notebook.run(f"{get}; c.request('GET', '/'); print('status', c.getresponse().status)").count("status 200")
    (report,) = of_type(notebook.execute("%raykernel doctor")[1], "display_data")
    assert all("/dev/shm" in report["content"]["data"][kind] for kind in ("text/plain", "text/html"))


def test_several_kernels(notebook):
    notebook.run("%%raykernel\nwho = 'main'")
    notebook.run("%raykernel start other --cpus 0.1")
    notebook.run("%%raykernel\nwho = 'other'")
    assert "already running" in notebook.run("%reload_ext raykernels\n%raykernel start other --cpus 0.1")
    assert notebook.run("%%raykernel main\nwho") == "'main'" and notebook.run("%raykernel pull who\nwho") == "'other'"
    notebook.run("%raykernel resize --cpus 0.2")
    assert "CPU=0.2" in notebook.run("%raykernel status") and notebook.run("%%raykernel\nwho") == "'other'"
    assert "died" in refusal(notebook, "%%raykernel\nimport os; os._exit(3)")
    assert "os._exit(3)" in notebook.run("%raykernel logs other")
    notebook.run("%raykernel restart other")
    assert notebook.run("%%raykernel\n1") == "1" and notebook.run("%raykernel stop") == "Stopped other."
    assert "closed" in refusal(notebook, "%%raykernel\n1")
    notebook.run("%raykernel use main")


def test_when_the_notebook_restarts_during_a_cell(cluster, tmp_path):
    """sparkmagic#646: its own kernel is released, and a detached one runs on and can be used again."""
    namespace = uuid.uuid4().hex
    with contextlib.closing(LocalKernel(tmp_path / "notebook", LOAD, {"RAYKERNELS_NAMESPACE": namespace})) as notebook:
        notebook.run("%raykernel start owned --cpus 0.1\n%raykernel start lasting --cpus 0.1\n%raykernel detach")
        notebook.client.execute(
            f"%%raykernel\nimport os, time; print('working', flush=True)\n"
            f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)\nresult = 42; print('unattended')"
        )
        read_until(notebook, says("working"))
        notebook.manager.restart_kernel()
        notebook.client.wait_for_ready(TIMEOUT)
        until(lambda: [info.name for info in raykernels.list_kernels(namespace)] == ["lasting"])
        (tmp_path / "go").touch()
        assert notebook.run(f"{LOAD}\n%raykernel use lasting\n%raykernel pull result\nresult") == "42"
        assert notebook.run("%raykernel logs").endswith("working\nunattended")
        notebook.run("%raykernel stop")


def test_in_a_terminal(notebook, tmp_path):
    script = tmp_path / "session.ipy"
    script.write_text(
        f"{LOAD}\n%raykernel use main --namespace magics\n%raykernel status\n"
        "get_ipython().run_cell_magic('raykernel', '', 'print(input(\"Name? \")); 6 * 7')\n"
    )
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "--colors=nocolor", str(script)]
    done = subprocess.run(command, cwd=tmp_path, input="Ada\n", capture_output=True, text=True, check=True)
    assert "CPU=0.1" in done.stdout and done.stdout.endswith("Name? Ada\n42\n") and "<" not in done.stdout


def shown(kernel, code):
    result = kernel.execute(code).raise_for_error()
    return result.stdout + "".join(output.get("data", {}).get("text/plain", "") for output in result.outputs)


def test_inside_a_ray_kernel_they_act_on_that_kernel(start):
    kernel = start(num_cpus=0.1)
    status = shown(kernel, "x = 1\n%raykernel status")
    assert kernel.name in status and kernel.info().node_id[:8] in status and re.search("Use +CPU=.*memory=", status)
    assert shown(kernel, "%%raykernel\ny = x + 1\ny") == "2"
    assert "y = x + 1" in shown(kernel, "%raykernel logs -n 1")
    assert kernel.name in shown(kernel, "%raykernel ls")
    assert "nothing to send" in kernel.execute("%raykernel push x").stderr
    assert f"raykernels forward {kernel.name} 8000" in kernel.execute("%raykernel forward 8000").stderr
    assert "GPU=99" in kernel.execute("%raykernel resize --gpus 99").stderr
    assert "when the cell ends" in shown(kernel, "%raykernel resize --cpus 0.2")
    assert shown(kernel, "y") == "2" and kernel.info().resources["CPU"] == 0.2
    shown(kernel, "%raykernel detach")
    until(lambda: kernel.info().owner is None)
    pid = kernel.info().pid
    shown(kernel, "%raykernel restart")
    until(lambda: kernel.info().pid not in (pid, None))
    assert shown(kernel, "'y' in globals()") == "False"
    shown(kernel, "%raykernel stop")
    until(lambda: kernel.info().state == "dead")


def test_a_ray_kernel_that_owns_another_does_not_hibernate(start):
    kernel = start(num_cpus=0.1)
    shown(kernel, "%raykernel start inner --cpus 0.1\npass")
    assert shown(kernel, "%%raykernel\nimport os; os.getpid()") != str(kernel.info().pid)
    with pytest.raises(raykernels.StateLoss) as loss:
        kernel.hibernate()
    assert list(loss.value.skipped) == ["kernel inner"]
    shown(kernel, "%raykernel stop")
    kernel.hibernate()
