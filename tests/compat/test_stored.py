"""Files and messages that release 0.1 wrote open whole. `write_release_0_1.py` shows what went into them."""

import asyncio
import base64
import json
import pickle
import shutil
import sys
from pathlib import Path

import msgspec
import pytest
from local_kernel import LocalKernel
from zmq import curve_public

import raykernels
from raykernels import config, errors, model
from raykernels.client.discovery import access
from raykernels.cluster.store import Store
from raykernels.jupyter import options
from raykernels.net.rpc import Dispatcher
from raykernels.node import protocol
from raykernels.node.supervisor.clients import Clients
from raykernels.node.supervisor.handover import _LaunchPart
from raykernels.policy.registry import Record
from raykernels.sync import ledger
from raykernels.wire import calls, frames, health, ops, service, session
from raykernels.wire.files import Stamp
from raykernels.wire.users import Credential

STORED = Path(__file__).parent / "release_0_1"


def read(name):
    return (STORED / name).read_bytes()


def cut_to(value, old):
    """Return `value` as JSON holds it, without the keys that `old` lacks: a later release may add some."""
    value = json.loads(msgspec.json.encode(value, enc_hook=config.encode_value))
    if isinstance(old, dict) and isinstance(value, dict):
        return {key: cut_to(value[key], old[key]) for key in old if key in value}
    if isinstance(old, list) and isinstance(value, list) and len(old) == len(value):
        return list(map(cut_to, value, old))
    return value


def assert_holds(value, old):
    assert cut_to(value, old) == old


@pytest.mark.parametrize(("name", "kind"), [("record.json", Record), ("credential.json", Credential)])
def test_a_file_of_the_head_keeps_every_value(name, kind):
    assert_holds(msgspec.json.decode(read(name), type=kind), json.loads(read(name)))


def test_the_head_keeps_its_keys(tmp_path):
    shutil.copy(STORED / "keys.json", tmp_path)
    assert_holds(Store(str(tmp_path)).secrets(), json.loads(read("keys.json")))


def test_a_saved_cluster_keeps_every_value():
    assert_holds(access.load(STORED / "cluster.json"), json.loads(read("cluster.json")))


def test_a_token_gives_the_key_of_its_credential():
    given = access.from_token(read("token.txt").decode())
    assert curve_public(given.keys.secret.encode()).decode() == json.loads(read("credential.json"))["key"]
    assert given.keys.relay == json.loads(read("cluster.json"))["keys"]["relay"]
    assert given.namespace == "team"


def test_a_config_means_the_same():
    expected = {
        "pass_env": ["HF_*"],
        "park_after": 300,
        "idle_timeout": 10800,
        "pool": {"spares": 0},
        "journal": {"disk": 32 * 2**20},
        "hibernation": {"max_size": 2**30},
        "preemption": {"default": "pause"},
        "sandbox": {"network": "none", "mounts": ["/data:ro"]},
        "quotas": {"default": {"kernels": 5, "resources": {"CPU": 8, "memory": 16 * 2**30}}},
        "profiles": {"small": {"description": "Half a CPU", "resources": {"CPU": 0.5}, "max": {"CPU": 1}}},
        "groups": {"staff": {"profiles": ["small"]}},
    }
    assert_holds(config.load(STORED / "config.toml"), expected)


def test_an_actor_ignores_the_config_keys_of_a_later_release():
    known = config.load(STORED / "config.toml")
    later = msgspec.msgpack.decode(calls.encode(known))
    for section in (later, later["pool"], later["profiles"]["small"], later["quotas"]["default"]):
        section["from_a_later_release"] = {"every": 60}
    assert calls.decode(calls.encode({"config": later}), service.Configure).config == known


def test_a_kernelspec_asks_for_the_same_kernel():
    spec = json.loads(read("kernel.json"))
    asked = options.to_arguments(options.parse_launch(spec["argv"]), spec["env"])
    expected = {"num_cpus": "2", "memory": "4Gi", "label_selector": {"zone": "a"}, "env": {"MODE": "fast"}}
    assert_holds(asked, {**expected, "detached": True})


def test_a_mirror_keeps_its_place_and_its_ledger(tmp_path, monkeypatch):
    shutil.copytree(STORED / "ledger/files", tmp_path / "files")
    monkeypatch.setenv("RAYKERNELS_HOME", str(tmp_path))
    folder = Path("/projects/study")

    async def entries():
        kept = ledger.Ledger(folder, "a mirror")
        async with kept.held():
            return kept.entries

    assert ledger.place_of(folder) == read("ledger/place.txt").decode()
    assert asyncio.run(entries()) == {
        "data": ledger.Agreed(Stamp("folder"), Stamp("folder")),
        "data/notes.txt": ledger.Agreed(Stamp("file", 12, 1, 2, 0o644), Stamp("file", 12, 3, 4, 0o644), b"digest"),
    }


@pytest.fixture(scope="module")
def woken(tmp_path_factory):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("A snapshot opens only in the Python that wrote it, which was 3.11.")
    folder = tmp_path_factory.mktemp("woken")
    kernel = LocalKernel(
        folder, "__import__('raykernels.node.inkernel.agent').node.inkernel.agent.install(get_ipython().kernel)"
    )
    try:
        kernel.reply = kernel.request("restore", path=shutil.copy(STORED / "snapshot.variables", folder))
        yield kernel
    finally:
        kernel.close()


def test_a_snapshot_loses_nothing(woken):
    assert_holds(woken.reply, {"status": "ok"})
    assert woken.reply["skipped"] == {}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("scaled(5)", "30"),
        ("scaled.__globals__ is globals()", "True"),
        ("add() or read()", "2"),
        ("square(3), square.cache_info().maxsize", "(9, 7)"),
        ("box.size, type(box) is Box", "(4, True)"),
        ("int(grid.sum())", "33550336"),
        ("corner.tolist(), np.shares_memory(corner, grid)", "([[4096.0, 4098.0]], True)"),
        ("file.closed, file.name, file.mode", "(True, '/dev/null', 'w')"),
        ("shell is get_ipython(), out is sys.stdout", "(True, True)"),
        ("os.environ['FROM_CELL']", "'kept'"),
        ("Out[1], In[2]", "(42, '1 / 0')"),
    ],
)
def test_a_snapshot_gives_its_values_back(woken, expression, expected):
    assert woken.run(expression) == expected


def test_a_snapshot_tells_how_its_kernel_was_launched():
    data = read("snapshot.launch")
    assert_holds(calls.decode(data, _LaunchPart), msgspec.msgpack.decode(data))


def test_a_snapshot_tells_what_each_client_has_read(tmp_path):
    async def load_and_save():
        clients = Clients("kernel-1", Dispatcher())
        with (STORED / "snapshot.link").open("rb") as old, (tmp_path / "link").open("wb") as new:
            clients.save(new, clients.load(old, config.Journal()))

    def head(data):
        return json.loads(msgspec.json.encode(msgspec.msgpack.decode(data[8 : 8 + int.from_bytes(data[:8], "big")])))

    asyncio.run(load_and_save())
    assert_holds(head((tmp_path / "link").read_bytes()), head(read("snapshot.link")))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hello", frames.Hello((1,), "0.1.0", "kernel-1")),
        ("welcome", frames.Welcome(1, "0.1.0", "head:6379")),
        ("refused", frames.Refused("revoked", True, True)),
    ],
)
def test_a_frame_of_the_handshake(name, expected):
    frame = read(f"frames/{name}")
    assert frames.kind_of(frame) == frames.Kind[name.upper()]
    assert calls.decode(frame[1:], type(expected)) == expected


def test_a_call():
    call = calls.decode(read("frames/call")[1:], calls.Exchange)
    assert (call.number, call.name) == (3, ops.Find.wire_name)
    assert calls.decode(call.body, ops.Find) == ops.Find("team", "saved")


def test_a_failure():
    error = calls.decode(read("frames/failure")[1:], calls.Exchange).error()
    assert type(error) is errors.StateLoss
    assert error.skipped == {"lock": "it cannot be pickled"}


def test_frames_of_compressed_messages():
    receiver = session.Session(session.Ledger(), {})
    received = {}
    for frame in map(bytes.fromhex, read("frames/data.hex").decode().split()):
        assert frames.stream_of(frame) == 7
        for delivery in receiver.receive(frame[5:], 0):
            received[delivery.channel] = list(map(bytes, delivery.parts))
    image = b'{"image/png": "' + base64.b64encode(bytes(range(256)) * 3) + b'"}'
    assert received == {
        session.Channel.SHELL: [b"header", b"request"],
        session.Channel.IOPUB: [image, b"a line of output\n" * 1000],
    }


@pytest.mark.parametrize("line", read("fork_server.jsonl").splitlines(), ids=lambda line: json.loads(line)["type"])
def test_a_line_of_the_fork_server_is_read_and_written_the_same(line):
    assert_holds(json.loads(protocol.line(protocol.parse(line))), json.loads(line))


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads(read("objects.pickle"))


def test_a_pickled_result(pickled):
    result = pickled["result"]
    assert type(result) is raykernels.Result
    assert (result.ok, result.stdout, result.text, result.execution_count) == (True, "ready\n", "42", 1)
    with pytest.raises(errors.CellError, match="ZeroDivisionError: division by zero"):
        pickled["failed"].raise_for_error()


def test_a_pickled_listing(pickled):
    [info] = pickled["listing"]
    assert (info.name, info.profile, info.resources) == ("saved", "small", {"CPU": 0.5})
    assert "saved" in pickled["listing"]._repr_html_()


def test_a_pickled_report(pickled):
    report = pickled["report"]
    assert {"grid", "scaled"} <= set(report.saved)
    assert (report.skipped, report.size, report.moved) == ({}, len(read("snapshot.variables")), False)


def test_pickles_of_the_model(pickled):
    grant = model.Grant(credential="id", profiles=("small",), groups=("staff",))
    assert pickled["request"] == model.Request(namespace="team", grace=5, grant=grant)
    assert pickled["info"] == model.KernelInfo(
        id="1",
        name="k",
        namespace="team",
        state=model.State.parked,
        usage=model.Usage(cpu=0.5, memory=1024),
        link=model.LinkInfo("a:1", "curve", round_trip=0.25, bytes_before=9, bytes_after=3, reconnects=1),
        sandbox=model.SandboxInfo("landlock", "none", debugger=False, gaps={"network": "no namespaces"}),
        owner="me@laptop",
        created=1.5,
        idle_since=2.5,
    )


def test_a_pickled_diagnosis(pickled):
    node = health.NodeHealth(
        label="a",
        versions=health.Versions(python="3.11.7", raykernels="0.1.0", ray="2.61.0"),
        scratch=health.Scratch(path="/scratch", free=5),
        isolation={"node": "no"},
        sandbox=pickled["info"].sandbox,
    )
    shm = health.ShmReport(ok=True, nodes=[health.NodeShm(node_id="abc", host="a", verdict="warn", capacity=2**30)])
    checks = [health.Check(name="relay", verdict="fail", detail="silent")]
    assert pickled["diagnosis"] == health.Diagnosis(False, checks, shm=shm, nodes=[node], dashboard="http://a")


def test_errors_keep_their_class_in_a_pickle_and_on_the_wire(pickled):
    for name, error in pickled["errors"].items():
        assert type(error) is getattr(raykernels, name)
        assert str(error) == "the cause"
        assert calls.Failure.of(0, error).kind == name
        assert type(calls.Failure(0, name, "the cause").error()) is type(error)
    assert pickled["loss"].skipped == {"lock": "it cannot be pickled"}
