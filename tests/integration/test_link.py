"""The link on a bad network. The conformance tests run on both carriers."""

import contextlib
import os
import random
import signal
import subprocess
import sys

import psutil
import pytest
import zmq
from kernelspecs import install, messages_until_idle, run, running, text_of
from proxy import Network
from support import Threads, cli, cli_json, free_port, python, until, value

import raykernels
from raykernels.client.discovery import clusters
from raykernels.wire import frames
from raykernels.wire.calls import Failure, Return, call_of, decode, encode
from raykernels.wire.frames import Hello, Kind
from raykernels.wire.ops import Connect, Connected, ListKernels


@pytest.fixture
def access(cluster):
    raykernels.list_kernels()
    return clusters.find().access


@pytest.fixture
def network(access, monkeypatch):
    with contextlib.closing(Network(access.relays[0])) as proxy:
        monkeypatch.setenv("RAYKERNELS_RELAY", proxy.address)
        yield proxy


def kill_relay(cluster):
    pid = cluster.pid_of("relay")
    os.kill(pid, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(pid))


def counting(stop):
    return f"""
import itertools, os, time
for n in itertools.count():
    print(n, flush=True)
    time.sleep(0.002)
    if os.path.exists({str(stop)!r}): break
"""


def assert_counted(text, kernel):
    assert text.split() == [str(n) for n in range(int(kernel.execute("n").text) + 1)]


@pytest.fixture(params=["zmq", "ray"])
def kernel(request, cluster, monkeypatch):
    options = {}
    if request.param == "ray":
        monkeypatch.setenv("RAYKERNELS_RELAY", f"127.0.0.1:{free_port()}")
        options = {"cluster": cluster.client_address}
    with raykernels.start(**options) as started:
        assert started.info().link.carrier == request.param
        yield started


def test_conformance(cluster, kernel, tmp_path):
    data = random.Random(0).randbytes(9 * 2**20)
    kernel.push(data=data)
    assert kernel.pull("data") == data

    with pytest.raises(raykernels.ExecutionTimeout):
        kernel.execute("while True: print('x' * 1000)", timeout=0.5)

    heard = []
    with Threads() as threads:
        cell = threads.submit(kernel.execute, counting(tmp_path / "stop"), on_output=heard.append)
        until(lambda: heard)
        kill_relay(cluster)
        until(lambda: kernel.info().link.reconnects)
        (tmp_path / "stop").touch()
        assert_counted(cell.result().stdout, kernel)

    kernel.restart()
    link = kernel.info().link
    assert kernel.execute("1").ok and 0 < link.round_trip < 30 and 18 * 2**20 < link.bytes_after < link.bytes_before


def test_the_carrier_is_chosen_by_itself_under_ray_client(cluster):
    code = f"""
        import ray, raykernels
        ray.init({cluster.client_address!r}, namespace="afar")
        with raykernels.start() as kernel:
            print(kernel.execute("6 * 7").text, kernel.info().link.carrier, kernel.info().namespace, bool(kernel.actor))
    """
    assert python(code, env={"RAYKERNELS_RELAY": f"127.0.0.1:{free_port()}"}).stdout.split() == [
        "42",
        "ray",
        "afar",
        "True",
    ]


def test_a_hundred_cuts_and_relay_kills_lose_nothing(cluster, network, tmp_path):
    chance, heard = random.Random(3), []
    with raykernels.start(grace=600) as talker, raykernels.start(grace=600) as listener:
        listener.execute("ran = []")
        with Threads(101) as threads:
            cell = threads.submit(talker.execute, counting(tmp_path / "stop"), on_output=heard.append)
            kills, cells = set(chance.sample(range(100), 10)), []
            for number in range(100):
                goal = len(heard) + chance.randint(1, 20)
                until(lambda goal=goal: len(heard) >= goal and talker.info().link.reconnects >= len(cells))
                cells.append(threads.submit(listener.execute, f"ran.append({number})"))
                kill_relay(cluster) if number in kills else network.cut()
            (tmp_path / "stop").touch()
            assert_counted(cell.result().stdout, talker)
            assert all(cell.result().ok for cell in cells)
        assert sorted(value(listener, "ran")) == list(range(100))


def test_jupyter_sees_a_slow_kernel_through_a_half_open_link(network, tmp_path):
    with running(install("roaming", "provisioner")) as (manager, client):
        request = client.execute(counting(tmp_path / "stop"))
        first = until(lambda: client.get_iopub_msg(timeout=60)["content"].get("text"))
        network.go_half_open()
        second = client.execute("print('once', n)")
        (tmp_path / "stop").touch()
        lines = (first + text_of(messages_until_idle(client, request))).split()
        assert lines == [str(n) for n in range(len(lines))]
        assert text_of(messages_until_idle(client, second)) == f"once {lines[-1]}\n"
        assert manager.is_alive() and client.hb_channel.is_beating() and run(client, "print(len(In))") == "4\n"


def test_an_absent_client_stalls_nothing_and_is_told_what_was_dropped(cluster, network, tmp_path):
    gate = tmp_path / "gate"
    code = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
    code += "for n in range(3000): print(n, 'x' * 100_000, flush=True)"
    with raykernels.start(name="flooded", grace=600) as kernel, Threads() as threads:
        actor = psutil.Process(cluster.pid_of(kernel.actor_name))
        before, cell = actor.memory_info().rss, threads.submit(kernel.execute, code)
        until(lambda: kernel.info().state == "busy")
        network.cut(stay_down=True)
        gate.touch()
        direct = {"RAYKERNELS_RELAY": ""}
        until(lambda: ("flooded", "idle") in [(i["name"], i["state"]) for i in cli_json("ls", env=direct)], 120)
        assert "\n2999 xxx" in cli("logs", "flooded", env=direct).stdout
        assert actor.memory_info().rss - before < 100 * 2**20
        network.up = True
        numbers = [int(line.split()[0]) for line in cell.result().stdout.splitlines()]
    assert numbers == sorted(set(numbers)) and (numbers[0], numbers[-1]) == (0, 2999) and len(numbers) < 1000
    assert "MiB of output was dropped" in cell.result().stderr


def test_a_client_that_never_reads_does_not_stop_the_others(start):
    kernel = start()
    deaf = kernel.client()
    try:
        assert len(kernel.execute("for n in range(9000): display('x' * 3000)", timeout=120).outputs) == 9000
    finally:
        deaf.stop_channels()


def test_a_kernel_that_was_only_out_of_reach_is_still_restarted(network):
    with raykernels.start(grace=600) as kernel:
        kernel.execute("old = 1")
        network.cut(stay_down=True)
        until(lambda: kernel._bridge.link.down_since)
        with pytest.raises(raykernels.ClusterUnreachable):
            kernel.restart()
        network.up = True
        kernel.restart()
        assert not value(kernel, "'old' in dir()")


def test_a_revived_kernel_waits_out_a_long_outage(network):
    with raykernels.start(grace=600) as kernel:
        with pytest.raises(raykernels.KernelDied):
            kernel.execute("import os; os._exit(1)")
        kernel.restart()
        kernel.execute("kept = 1")
        network.cut(stay_down=True)
        until(lambda: "does not answer" in kernel._bridge.link.problem or kernel._bridge.error)
        network.up = True
        assert not kernel._bridge.link.mend and kernel.execute("kept", timeout=60).text == "1"


def test_nothing_crosses_in_the_clear(network):
    with raykernels.start(env={"KEY": "sesame-sesame"}, name="plain-name") as kernel:
        assert kernel.execute("1").ok and kernel.info().link.address == network.address
    assert len(network.seen) > 1000 and b"sesame" not in network.seen and b"plain-name" not in network.seen


def test_attach_and_logs(cluster, tmp_path):
    cli("start", "later")
    try:
        assert cli("attach", "later", input="x = 20\nfor i in range(2):\n  x += 11\n\nx\n").stdout == "42\n"
        with raykernels.get("later") as kernel, Threads() as threads:
            cell = threads.submit(kernel.execute, counting(tmp_path / "stop"))
            until(lambda: kernel.outputs()[-1].running and kernel.outputs()[-1].stdout)
            command = [sys.executable, "-m", "raykernels", "logs", "-f", "later"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
                until(lambda: "break" in follower.stdout.readline())
                (tmp_path / "stop").touch()
                printed = cell.result().stdout
                kernel.close()
                assert follower.stdout.read() == printed
    finally:
        cli("stop", "later", check=False)
    assert cli_json("logs", "later")[0]["code"] == "x = 20"


@contextlib.contextmanager
def peer(access, **keys):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        for name, key in keys.items():
            setattr(dealer, name, key)
        monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        dealer.connect(f"tcp://{access.relays[0]}")
        with monitor:
            yield dealer, monitor


def keys_for(access, secret):
    return {
        "curve_serverkey": access.keys.relay.encode(),
        "curve_secretkey": secret,
        "curve_publickey": zmq.curve_public(secret),
    }


def ask(dealer, op):
    dealer.send(bytes([Kind.CALL]) + encode(call_of(1, op)))
    return decode(dealer.recv()[1:], Return | Failure)


@pytest.mark.parametrize("with_a_key", [False, True])
def test_a_stranger_gets_nothing(access, with_a_key):
    with peer(access, **(keys_for(access, zmq.curve_keypair()[1]) if with_a_key else {})) as (dealer, monitor):
        with contextlib.suppress(zmq.Again):
            dealer.send(frames.pack(Kind.HELLO, Hello((1,))), zmq.NOBLOCK)
        assert monitor.poll(30_000) and not dealer.poll(0)


def test_a_bad_frame_ends_that_one_connection(access, start):
    from raykernels.wire.service import ShutDown

    bystander, keys = start(), keys_for(access, access.keys.secret.encode())
    with peer(access, **keys) as (dealer, monitor):

        def refusal(frame):
            dealer.send(frame)
            return decode(dealer.recv()[1:], frames.Refused).reason

        def greet():
            dealer.send(frames.pack(Kind.HELLO, Hello((1,))))
            assert dealer.recv()[0] == Kind.WELCOME

        assert "speaks link version 99" in refusal(frames.pack(Kind.HELLO, Hello((99,))))
        assert "role" in refusal(frames.pack(Kind.HELLO, Hello((1,), actor=bystander.actor_name)))
        assert "before the greeting" in refusal(bytes([Kind.CALL]) + encode(call_of(1, ListKernels())))
        for frame in (b"", b"\xff", b"\x07\0", b"\x06\xc1"):
            greet()
            assert "ended the connection" in refusal(frame)
        greet()
        assert isinstance(ask(dealer, ShutDown(True)), Failure)
        stream = decode(ask(dealer, Connect(bystander.id, "rude")).value, Connected).stream
        dealer.send(frames.prefix(Kind.DATA, stream) + b"\xc1 not an attach")
        assert dealer.recv() == frames.prefix(Kind.CLOSE, stream)
        dealer.send(bytes(frames.MAX_FRAME * 2))
        assert monitor.poll(30_000)
    assert bystander.execute("1").ok and bystander.info().link.reconnects == 0
