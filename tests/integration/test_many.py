"""What programs with many kernels use: shared and reused actors, the async API, forks, and pickled handles."""

import asyncio
import os
import pickle
import signal
from pathlib import Path

import psutil
import pytest
from support import Threads, alive, cli, until, value

import raykernels
from raykernels import ExecutionTimeout, InvalidRequest, KernelDied, QuotaExceeded, StateLoss, aio

SMALL = {"num_cpus": 0.1, "label_selector": {"name": "a"}}
ACTOR_PID = """
import psutil, raykernels.node.inkernel.own as own
next(one.pid for one in psutil.net_connections("unix") if one.laddr == str(own._path))
"""


def test_kernels_of_one_namespace_share_an_actor_and_do_not_touch_each_other(start, cluster):
    with Threads() as threads:
        steady, flooding, crashing, closing = threads.map(lambda _: start(shared_actor=True, **SMALL), range(4))
        stranger, alone = start(shared_actor=True, namespace="other", **SMALL), start(**SMALL)
        assert len({kernel.actor_name for kernel in (steady, flooding, crashing, closing)}) == 1
        assert len({kernel.actor_name for kernel in (steady, stranger, alone)}) == 3
        steady.execute("kept = 1")
        seen = []
        flood = threads.submit(flooding.execute, "while True: print('x' * 1000)", on_output=seen.append, max_output=0)
        until(lambda: seen)
        with pytest.raises(KernelDied):
            crashing.execute("import os; os._exit(1)")
        pid = closing.info().pid
        closing.close()
        assert value(steady, "kept") == 1
        flooding.interrupt()
        assert flood.result().error.ename == "KeyboardInterrupt"
    assert not alive(pid)
    flooding.hibernate()
    assert value(flooding, "2") == 2
    assert flooding.actor_name == steady.actor_name


def test_the_loss_of_a_shared_actor_is_a_death_that_checkpoints_mend(start, cluster):
    kernels = [start(shared_actor=True, **SMALL) for _ in range(2)]
    for number, kernel in enumerate(kernels):
        kernel.execute(f"mine = {number}")
        kernel.checkpoint()
    os.kill(cluster.pid_of(kernels[0].actor_name), signal.SIGKILL)
    for number, kernel in enumerate(kernels):
        until(lambda kernel=kernel: kernel.info().state == "dead")
        assert "its actor died" in kernel.info().reason
        kernel.restore()
        assert value(kernel, "mine") == number


def test_an_actor_is_used_again_unless_a_caller_was_told_its_name(start):
    def actor_of_next():
        with start(**SMALL) as kernel:
            return value(kernel, ACTOR_PID)

    used = set()

    def comes_again():
        pid = actor_of_next()
        return pid in used or used.add(pid)

    until(comes_again)
    with start(**SMALL) as named:
        pid = value(named, ACTOR_PID)
        assert named.actor_name
    until(lambda: not alive(pid))


def test_the_async_api_runs_kernels_side_by_side_and_cancelling_interrupts(cluster, tmp_path):
    async def main():
        async with await aio.start(name="async", **SMALL) as first, await aio.start(**SMALL) as second:
            await first.push(gate=str(tmp_path / "gate"))
            waiting = asyncio.ensure_future(first.execute("import os\nwhile not os.path.exists(gate): pass\n'through'"))
            await second.execute(f"open({str(tmp_path / 'gate')!r}, 'w').close()")
            assert (await waiting).text == "'through'"

            started = asyncio.Event()
            code = "try:\n    print(flush=True)\n    while True: pass\nexcept KeyboardInterrupt: stopped = True"
            running = asyncio.ensure_future(first.execute(code, on_output=lambda output: started.set()))
            await started.wait()
            with pytest.raises(ExecutionTimeout, match="was not sent"):
                await first.execute("1", timeout=0.05)
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
            assert await first.pull("stopped") is True
            with pytest.raises(ExecutionTimeout) as timed_out:
                await first.execute("print('so far', flush=True)\nwhile True: pass", timeout=2)
            assert timed_out.value.result.stdout == "so far\n"

            async with await aio.get("async") as again:
                assert (await again.info()).id == first.id
            assert "async" in [info.name for info in await aio.list_kernels()]
            assert await first.actor_name
        assert "async" not in [info.name for info in await aio.list_kernels()]
        with pytest.raises(TypeError, match="num_cpu"):
            await aio.start(num_cpu=1)

    asyncio.run(main())


def test_a_start_that_is_cancelled_leaves_no_kernel(start):
    async def main():
        starting = asyncio.ensure_future(aio.start({"CPU": 0.1, "widget": 1}, name="given-up"))
        await asyncio.to_thread(until, lambda: "given-up" in names())
        starting.cancel()
        await asyncio.wait([starting])

    def names():
        return [info.name for info in raykernels.list_kernels()]

    start({"CPU": 0.1, "widget": 2})
    asyncio.run(main())
    until(lambda: "given-up" not in names())


def test_both_kinds_of_handle_have_the_same_members():
    def public(kind):
        return {name for name in vars(kind) if not name.startswith("_")}

    assert public(aio.Kernel) == public(raykernels.Kernel)


def test_forks_have_their_parents_state_and_each_its_own_files(start):
    parent = start(env={"COLOUR": "red"}, memory="1Gi", **SMALL)
    parent.execute("""
        import numpy as np, os, tempfile
        data = np.arange(2**21)
        log = open("log-of-forks", "w")
        log.write("parent ")
    """).raise_for_error()
    forks = parent.fork(2)
    try:
        assert len({kernel.actor_name for kernel in forks}) == 1
        assert [fork.info().resources for fork in forks] == [parent.info().resources] * 2
        mapped = "[line.split()[4] for line in open('/proc/self/maps') if '-4194304' in line]"
        assert len(value(forks[0], mapped)) == 4
        assert sorted(value(forks[0], mapped)) == sorted(value(forks[1], mapped))  # the same files, by inode
        for number, kernel in enumerate([*forks, parent]):
            kernel.execute(f"data[0] += {number + 1}; log.write('{number}'); log.flush()").raise_for_error()
        facts = "[int(data[0]), int(data[-1]), open('log-of-forks').read(), os.environ['COLOUR']]"
        for number, kernel in enumerate([*forks, parent]):
            assert value(kernel, facts) == [number + 1, 2**21 - 1, f"parent {number}", "red"]
        parent.close()
        forks[0].hibernate()
        assert value(forks[0], facts)[2:] == ["parent 0", "red"]
        forks[1].restart()
        assert value(forks[1], "['data' in dir(), __import__('os').environ['COLOUR']]") == [False, "red"]
    finally:
        for fork in forks:
            fork.close()


def test_a_fork_has_a_copy_of_the_project_that_goes_with_it(start, tmp_path, capsys):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "data.txt").write_text("data")
    parent = start(workdir=tmp_path / "notebooks", project=tmp_path, **SMALL)
    reader, writer = parent.fork(2)
    with reader, writer:
        writer.execute("open('../data.txt', 'w').write('changed')").raise_for_error()
        assert value(reader, "open('../data.txt').read()") == (tmp_path / "data.txt").read_text() == "data"
        read, written = (Path(kernel.info().workdir) for kernel in (reader, writer))
    assert not read.exists()
    assert (written.parent / "data.txt").read_text() == "changed"
    assert str(written.parent) in capsys.readouterr().err


def test_forks_start_all_or_none(start):
    parent = start(namespace="three", **SMALL)
    with pytest.raises(QuotaExceeded):
        parent.fork(3)
    with pytest.raises(InvalidRequest, match="whole number"):
        parent.fork(0)
    parent.execute("numbers = (number for number in range(3)); next(numbers)")
    with pytest.raises(StateLoss, match="A fork would lack numbers"):
        parent.fork()
    assert [info.id for info in raykernels.list_kernels("three")] == [parent.id]


def test_a_ray_task_drives_a_kernel_that_it_does_not_own(start, cluster):
    kernel = start(**SMALL)
    kernel.execute("answer = 41")
    pickled = pickle.dumps(kernel)
    assert kernel._bridge.link.endpoint.access.keys.secret.encode() not in pickled
    task = f"""
        def drive(kernel):
            with kernel:
                return kernel.execute("answer += 1; answer").text
        ray.get(ray.remote(num_cpus=0)(drive).remote(__import__("pickle").loads({pickled!r})))
    """
    assert cluster.ray(task) == "42"
    assert value(pickle.loads(pickled), "answer") == 42
    assert psutil.pid_exists(kernel.info().pid)


def test_exec_runs_code_or_standard_input_and_exits_with_the_cells_status(start):
    name = start(**SMALL).name
    assert cli("exec", name, input="\ufeffx = 'é'\r\nprint(x)\r\n").stdout == "é\n"
    failed = cli("exec", name, "print(x); 1 / 0", check=False)
    assert (failed.returncode, failed.stdout) == (1, "é\n")
    assert "ZeroDivisionError" in failed.stderr
    assert "\x1b" not in failed.stderr
    exited = cli("exec", name, "raise SystemExit(3)", check=False)
    assert (exited.returncode, exited.stderr) == (3, "")


def test_a_result_gives_images_tables_and_a_plain_traceback(start):
    result = start(**SMALL).execute("""
        import matplotlib.pyplot as plt, pandas as pd
        display(pd.DataFrame({"a": ["x", "x"], "b": ["<i>", "y"], "c": [1, 2]}).set_index(["a", "b"]))
        plt.plot([1]); plt.show()
        1 / 0
    """)
    assert result.tables == [[["", "", "c"], ["a", "b", ""], ["x", "<i>", "1"], ["x", "y", "2"]]]
    [image] = result.images
    assert (image.mime_type, image.data[:4]) == ("image/png", b"\x89PNG")
    assert "1 / 0" in "\n".join(result.error.traceback)
