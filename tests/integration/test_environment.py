"""A kernel's own environment: a fork that cannot be told from a fresh start, its packages, and Ray inside it."""

import os
import stat
from pathlib import Path

import psutil
from support import python, until, value
from wheels import wheel

NODE = {"label_selector": {"name": "b"}}


def test_forked_kernels_share_nothing(start):
    code = """
        import sys
        preloaded = 'numpy.random' in sys.modules
        import multiprocessing, numpy, random, tempfile, uuid
        authkey = multiprocessing.current_process().authkey.hex()
        [preloaded, random.random(), numpy.random.rand(), uuid.uuid4(), tempfile.gettempdir(), authkey]
    """
    first, second = (value(start(preload=["numpy.random"], **NODE), code) for _ in range(2))
    assert first[0] and second[0]
    assert all(ours != theirs for ours, theirs in zip(first[1:], second[1:], strict=True))


def test_a_fork_has_a_fresh_interpreters_signals_threads_and_descriptors(start):
    code = """
        import os, psutil, signal, sys, threading
        status = [line for line in open('/proc/self/status') if line.startswith(('SigBlk', 'SigIgn', 'SigCgt'))]
        handlers = [repr(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
        names = sorted(set(os.environ) - {'PYTHONHASHSEED'})
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == 'LISTEN']
        [status, handlers, names, threading.active_count(), os.getsid(0) == os.getpid(), sys.executable, listening]
    """
    forked, fresh = start(**NODE), start(env={"PYTHONHASHSEED": "7"}, **NODE)
    assert value(forked, code) == value(fresh, code)
    seeded = python("print(hash('a'))", env={"PYTHONHASHSEED": "7"}).stdout
    assert value(fresh, "hash('a')") == int(seeded)


def test_a_preloaded_module_sees_this_kernels_variables_and_threads(start, tmp_path):
    (tmp_path / "settings.py").write_text("import os\nMODE, THREADS = os.getenv('MODE'), os.getenv('OMP_NUM_THREADS')")
    options = {
        "runtime_env": {"py_modules": [tmp_path / "settings.py"]},
        "preload": ["settings"],
        "num_cpus": 2,
        **NODE,
    }
    code = "import sys\n[sys.modules['settings'].MODE, sys.modules['settings'].THREADS]"
    assert value(start(**options), code) == [None, "2"]
    assert value(start(env={"MODE": "mine"}, **options), code) == ["mine", "2"]


def test_startup_files_run_in_the_first_kernel_and_after_a_restart(start):
    folder = Path(os.environ["IPYTHONDIR"], "profile_default/startup")
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / "names.py").write_text(
        "import asyncio, os; greeting = asyncio.run(asyncio.sleep(0, os.environ.get('GREETING')))"
    )
    try:
        kernel = start(env={"GREETING": "hello"})
        assert kernel.execute("greeting").text == "'hello'"
        kernel.restart()
        assert kernel.execute("greeting").text == "'hello'"
    finally:
        file.unlink()


def test_working_dir_and_py_modules_come_from_this_machine(start, tmp_path):
    (project := tmp_path / "project/only").mkdir(parents=True)
    (project / "data.txt").write_text("shipped")
    (project / "big.log").write_text("left behind")
    (package := tmp_path / "tools").mkdir()
    (package / "__init__.py").write_text("NAME = 'tools'")
    runtime_env = {
        "working_dir": project.parent,
        "py_modules": [package],
        "excludes": ["*.log"],
        "env_vars": {"A": "b"},
    }
    kernel = start(runtime_env=runtime_env, **NODE)
    code = "import os, tools\n[os.listdir('only'), tools.NAME, os.environ['A'], os.getcwd()]"
    *seen, cwd = value(kernel, code)
    assert seen == [["data.txt"], "tools", "b"] and cwd != str(project.parent)
    assert start(**NODE).execute("import tools").error.ename == "ModuleNotFoundError"


def test_pip_in_a_runtime_env(start, tmp_path):
    pip = {"packages": [str(wheel(tmp_path, "brought"))], "pip_install_options": ["--no-index"]}
    assert value(start(runtime_env={"pip": pip}, **NODE), "__import__('brought').VERSION") == "1.0"


def test_uv_in_a_runtime_env(start, tmp_path):
    uv = {"packages": [str(wheel(tmp_path, "fetched"))], "uv_pip_install_options": ["--offline"], "uv_check": False}
    assert value(start(runtime_env={"uv": uv}, **NODE), "__import__('fetched').VERSION") == "1.0"


def test_pip_installs_for_the_namespace_alone(start, tmp_path):
    kernel = start(namespace="installer", **NODE)
    assert "Successfully installed" in kernel.execute(f"%pip install --no-index {wheel(tmp_path, 'mine')}").stdout
    assert kernel.execute("import mine").ok
    said = kernel.execute("!python -c 'import mine, sys; print(sys.executable)'").stdout.strip()
    assert said == value(kernel, "__import__('sys').executable")
    assert "mine" in kernel.execute("!pip freeze --local").stdout
    assert start(namespace="installer", **NODE).execute("import mine").ok
    assert not start(namespace="bystander", **NODE).execute("import mine").ok


def test_scratch_is_private_and_outlasts_its_kernels(start):
    with start(namespace="keeper", **NODE) as first:
        first.execute("open('notes.txt', 'w').write('kept')")
        scratch = first.info().scratch
    assert stat.S_IMODE(os.stat(scratch).st_mode) == 0o700
    assert value(start(namespace="keeper", **NODE), "open('notes.txt').read()") == "kept"
    assert not start(namespace="another", **NODE).execute("open('notes.txt')").ok


def test_ray_inside_a_kernel(cluster, start):
    kernel = start(namespace="driver", **NODE)
    joined = value(
        kernel, "import ray, raykernels; ray.init()\n[len(ray.nodes()), raykernels.list_kernels()[0].namespace]"
    )
    assert joined == [3, "driver"]
    kernel.execute("kept = 1\n@ray.remote\ndef speak(seconds): print('from a task'); __import__('time').sleep(seconds)")

    def interrupt_once_heard(output):
        if "from a task" in output.get("text", ""):
            kernel.interrupt()

    result = kernel.execute("ray.get(speak.remote(600))", timeout=90, on_output=interrupt_once_heard)
    assert "from a task" in result.stdout and result.error.ename == "KeyboardInterrupt"
    assert kernel.execute("kept").text == "1"
    kernel.close()
    until(lambda: cluster.free("CPU") == 8)


def test_our_actors_leave_out_libraries_that_a_users_task_still_gets(cluster, start):
    def has_arrow(pid):
        return "libarrow" in Path(f"/proc/{pid}/maps").read_text()

    assert not any(has_arrow(cluster.pid_of(name)) for name in ("controller", "relay", start(**NODE).actor_name))
    task = "ray.remote(lambda: __import__('raykernels.cluster.actors') and os.getpid())"
    assert has_arrow(cluster.ray(f"ray.get({task}.remote())"))


def test_a_prewarmed_kernel_shows_no_trace_of_it_and_one_that_died_is_replaced(start):
    kernel = start(**NODE)
    first = kernel.execute("print(In, Out); 7")
    assert (first.execution_count, first.stdout, first.text) == (1, "['', 'print(In, Out); 7'] {}\n", "7")
    ours = psutil.Process(kernel.info().pid)

    def prewarmed_kernels():
        return [
            prewarmed
            for nanny in ours.parent().parent().children()
            for prewarmed in nanny.children()
            if prewarmed != ours
        ]

    for prewarmed in until(
        lambda: len(found := prewarmed_kernels()) == 4 and found, what="one for each spare, two for restarts"
    ):
        prewarmed.kill()
    kernel.restart()
    assert kernel.execute("1").ok and start(**NODE).execute("1").ok


def test_a_kernel_survives_its_templates_crash(start):
    kernel = start(**NODE)
    kernel.execute("kept = 1")
    template = psutil.Process(kernel.info().pid).parent().parent()
    assert "forkserver" in " ".join(template.cmdline())
    template.kill()
    assert kernel.execute("kept").text == "1"
    kernel.restart()
    assert kernel.execute("1").ok and start(**NODE).execute("1").ok
