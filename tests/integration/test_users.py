"""Credentials, on a real cluster."""

import json
import os
import stat
import time
from pathlib import Path

import pytest
import zmq
from jupyter_client.manager import start_new_kernel
from msgspec.structs import replace
from support import cli, cli_json, until, value
from users_support import shared_site, site  # noqa: F401

import raykernels
from raykernels import AccessDenied, InvalidRequest, KernelNotFound, QuotaExceeded, RayKernelsError
from raykernels.client import loop
from raykernels.client.discovery import access, clusters, relay
from raykernels.client.discovery.clusters import Endpoint
from raykernels.cluster.controller.checkpoints import Checkpoints
from raykernels.cluster.controller.requests import Requests
from raykernels.cluster.doctor.probe import Doctor
from raykernels.cluster.relay.blobs import Blobs
from raykernels.cluster.relay.credentials import Credentials
from raykernels.config import Config
from raykernels.jupyter import kernelspec
from raykernels.model import Grant, Request
from raykernels.net.connection import Connection, CurveTransport, Keys
from raykernels.wire import checkpoints, health, live, ops, runs, users
from raykernels.wire import service as internal

# ruff: noqa: F811


def ask(holder, op):
    return relay.ask(clusters.find(holder.name), op)


def about(kernel):
    """Every request that names a kernel or its namespace."""
    return [
        ops.Connect(kernel.id, "intruder"),
        ops.Connect(kernel.id, "intruder", Request(namespace="bob", name="mine"), incarnation=9),
        ops.Connect("a" * 16, "intruder", Request(namespace=kernel.namespace, name="planted")),
        ops.Wake(kernel.id),
        ops.Find(kernel.namespace, kernel.name),
        ops.Find("bob", kernel.id),
        ops.ListKernels(kernel.namespace),
        ops.StopKernel(kernel.id, "by an intruder"),
        ops.OwnerExited(kernel.id, "intruder"),
        ops.DetachKernel(kernel.id),
        ops.CancelResize(kernel.id, "token"),
        ops.ResizeKernel(kernel.id, {"CPU": 0.5}),
        ops.HibernateKernel(kernel.id),
        ops.KernelHistory(kernel.id),
        runs.ReadStored(kernel.id, "history"),
        runs.StoreRun(kernel.id),
        runs.ReleaseRun(kernel.id),
        live.Survey(kernel.namespace),
        live.Survey("bob", kernel.id),
        ops.Explain(kernel.id),
        checkpoints.ListCheckpoints(kernel.namespace, kernel.id),
        checkpoints.RemoveCheckpoint(kernel.namespace, "prepared"),
    ]


def of_the_operator(kernel, credential):
    key = zmq.curve_keypair()[0].decode()
    return [
        ops.BlobSize("packages/a.zip"),
        ops.PutBlob("packages/a.zip", "upload", 0, b"x", True),
        ops.GetBlob(f"history/{kernel.id}", 0),
        ops.GetBlob(f"checkpoints/{kernel.id}.json", 0),
        health.Diagnose(),
        health.ProbeShm(),
        users.Issue(users.Credential(key=key, namespace=kernel.namespace)),
        users.ListCredentials(),
        users.Revoke(credential),
        internal.HolderExited(credential),
        internal.Configure(Config()),
        internal.ShutDown(True),
        internal.WhereIsRelay(actor=False),
    ]


ANY_USERS = [ops.ListProfiles(), users.Offer(), users.WhoAmI()]


def test_every_request_with_no_credential_a_revoked_one_and_another_users(site, starter):
    alice, bob, gone, gateway = site.issue("alice"), site.issue("bob"), site.issue("alice"), site.issue(None)
    kernel = starter(cluster=alice.name, name="private")
    before = kernel.info()
    kernel.execute("secret = 7")
    theirs, operators = about(before), of_the_operator(before, alice.id)
    served = {
        function.__annotations__["op"].rpartition(".")[2]
        for service in (Requests, Checkpoints, Doctor, Blobs, Credentials)
        for function in vars(service).values()
        if hasattr(function, "handles_op")
    }
    assert served <= {type(op).__name__ for op in theirs + operators + ANY_USERS}, "add the new request to this test"

    stranger = clusters.find(alice.name).access
    stranger = replace(stranger, keys=Keys(stranger.keys.relay, zmq.curve_keypair()[1].decode()))
    site.revoke(gone)
    for op in theirs + operators + ANY_USERS:
        for endpoint in (Endpoint("the cluster", stranger), clusters.find(gone.name)):
            with pytest.raises(AccessDenied, match="refused this key"):
                relay.ask(endpoint, op)
    for op in theirs:
        with pytest.raises((AccessDenied, KernelNotFound)):
            ask(bob, op)
        with pytest.raises(AccessDenied, match="gateway's credential does not allow"):
            ask(gateway, op)
    for op in operators:
        with pytest.raises(AccessDenied, match="user's credential does not allow"):
            ask(alice, op)

    assert raykernels.list_kernels("*", cluster=bob.name) == []
    assert [info.name for info in site.kernels()] == ["private"]
    after = kernel.info()
    assert (after.pid, after.owner, after.resources) == (before.pid, before.owner, before.resources)
    assert value(kernel, "secret") == 7


def test_a_holder_cannot_pose_as_a_kernels_actor(site):
    theirs = clusters.find(site.issue("bob").name).access

    async def pose():
        await Connection(CurveTransport(theirs.relays[0], theirs.keys)).open(actor="kernel-1234")

    with pytest.raises(AccessDenied, match="not for that role"):
        loop.run(pose())


def test_the_commands_from_a_token_to_its_revocation(site, tmp_path):
    made = cli_json("token", "create", "carol", "--profile=small", "--label=[b]laptop", "--expires=1h", env=site.env)
    assert made["expires"] == pytest.approx(time.time() + 3600, abs=120)
    hers = {"RAYKERNELS_HOME": str(tmp_path / "home"), "RAYKERNELS_CLUSTER": "", "RAY_AUTH_TOKEN": "none"}
    wrapped = made["token"][:70] + "\r\n" + made["token"][70:] + "\n"
    assert "'carol'" in cli("login", input=wrapped, env=hers).stdout
    assert stat.S_IMODE((tmp_path / "home/clusters/default.json").stat().st_mode) == 0o600
    info = cli_json("start", "work", env=hers)
    assert (info["namespace"], info["profile"]) == ("carol", "small")

    listed = cli("token", "ls", "--namespace=carol", env=site.env).stdout
    assert made["id"] in listed and "[b]laptop" in listed and "rk1." not in listed
    secret = access.from_token(made["token"]).keys.secret
    kept = [*site.ray.folder.glob("home/state/**/*.json"), *site.ray.folder.glob("ray/session_latest/logs/*.*")]
    assert any(file.stem == made["id"] for file in kept)
    stored = b"".join(file.read_bytes() for file in kept if file.is_file())
    assert not any(spelling.encode() in stored for spelling in (secret, json.dumps(secret)[1:-1], made["token"]))

    assert made["id"] in cli("token", "revoke", "--namespace=carol", env=site.env).stdout
    refused = cli("ls", env=hers, check=False)
    assert refused.returncode == 1 and refused.stderr.startswith("AccessDenied")


def test_a_holder_stays_within_profiles_and_quota(site, starter, tmp_path, capsys):
    dave = site.issue("dave")
    for error, arguments in [
        (AccessDenied, {"profile": "special"}),
        (AccessDenied, {"namespace": "erin"}),
        (AccessDenied, {"runtime_env": {"env_vars": {"A": "b"}}}),
        (AccessDenied, {"runtime_env": {"working_dir": tmp_path}}),
        (AccessDenied, {"preload": ["os"]}),
        (AccessDenied, {"profile": "locked", "isolation": "process"}),
        (QuotaExceeded, {"resources": {"widget": 1}}),
    ]:
        with pytest.raises(error):
            starter(cluster=dave.name, **arguments)
    forged = Request(namespace="dave", name="forged", profile="special", grant=Grant(dave.id, ("special",)))
    with pytest.raises(AccessDenied, match="the profile 'special'"):
        ask(dave, ops.Connect("b" * 16, "client", forged))

    kernel = starter(cluster=dave.name)
    with pytest.raises(QuotaExceeded, match="may run 1 kernel"):
        starter(cluster=dave.name)

    for error, arguments in [
        (QuotaExceeded, {"resources": {"widget": 1}}),
        (QuotaExceeded, {"resources": {"memory": 0}}),
        (AccessDenied, {"label_selector": {"name": "head"}}),
    ]:
        with pytest.raises(error):
            kernel.resize(**arguments)
    kernel.resize(num_cpus=0.5)
    assert "does not allow examining" in str(kernel.execute("%raykernel doctor").outputs)
    said = [str(kernel.execute("%raykernel resize --resource widget=1").outputs)]
    until(lambda: said.append(capsys.readouterr().err) or "allows widget=0 at most" in "".join(said))
    assert kernel.info().resources == {"CPU": 0.5, "memory": 2**29}


def test_a_group_gives_profiles_and_a_quota_and_a_revival_is_judged_by_the_credential_that_asks(site, starter):
    member, plain = site.issue("fay", groups=("vision",)), site.issue("fay")
    other, kernel = (starter(cluster=member.name, profile=profile) for profile in ("small", "special"))
    assert [other.info().profile, kernel.info().profile] == ["small", "special"]
    other.close()
    dead = site.ask(ops.StopKernel(kernel.info().id, "to be revived"))
    with pytest.raises(AccessDenied, match="does not allow the profile 'special'"):
        ask(plain, ops.Connect(dead.id, "client", Request(namespace="fay", name=dead.name), incarnation=1000))
    until(lambda: kernel.info().state == "dead")
    kernel.restart()
    assert kernel.info().resources["widget"] == 1


def test_a_holder_gets_a_sandbox_by_default_and_cannot_enter_less(site, starter, tmp_path):
    holder = site.issue("gus")
    starter({"CPU": 0.25}, cluster=site.address, namespace="gus", name="trusted")
    with pytest.raises(RayKernelsError, match="needs 'sandbox'"):
        raykernels.get("trusted", cluster=holder.name).execute("1", timeout=20)
    try:
        kernel = starter(cluster=holder.name, profile="locked", workdir=tmp_path)
    except raykernels.IsolationUnavailable as error:
        pytest.skip(str(error))
    assert kernel.info().isolation == "sandbox"
    rays = value(kernel, "import os\n{name: text for name, text in os.environ.items() if name.startswith('RAY_AUTH')}")
    assert rays.keys() == {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN"}  # those of its private Ray
    assert rays["RAY_AUTH_TOKEN"] != os.environ["RAY_AUTH_TOKEN"]
    assert value(kernel, "os.getcwd()").startswith(kernel.info().scratch), "the node opened the holder's path"

    kernel.hibernate()
    starter(cluster=holder.name)
    with pytest.raises(QuotaExceeded, match="hibernated ones included"):
        starter(cluster=holder.name)


def test_kernelspecs_and_a_synced_folder_work_with_a_credential(site, tmp_path, monkeypatch):
    (tmp_path / "data.txt").write_text("here")
    spec = kernelspec.build("held", {"cluster": site.issue("hal").name, "profile": "small"})
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / ".jupyter"))
    kernelspec.install("held", spec)
    manager, client = start_new_kernel(kernel_name="held", cwd=str(tmp_path))
    try:
        reply = client.execute_interactive("assert open('data.txt').read() == 'here'", timeout=60)
        assert reply["content"]["status"] == "ok"
        assert len(site.kernels("hal")) == 1
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert site.kernels("hal") == []


def test_revoking_cuts_a_live_link_and_outlasts_a_restart(site, starter):
    kept, lost = site.issue("ivy"), site.issue("ivy")
    safe = starter(cluster=kept.name)
    safe.execute("x = 1")
    with raykernels.get(safe.name, cluster=lost.name) as cut, pytest.raises(AccessDenied):
        cut.execute("import time; print('on', flush=True); time.sleep(600)", on_output=lambda _: site.revoke(lost))
    safe.interrupt()

    site.ray.ray("ray.kill(ray.get_actor('relay', namespace='raykernels'))")
    assert value(safe, "x") == 1
    assert ask(kept, users.WhoAmI()).namespace == "ivy"
    with pytest.raises(AccessDenied):
        ask(lost, users.WhoAmI())


def test_a_credential_expires_under_an_open_connection(site):
    holder = site.issue("jo")

    async def outstay():
        connection = await relay.dial(clusters.find(holder.name))
        credential = await connection.call(users.WhoAmI())
        await relay.call(clusters.find(site.address), users.Issue(credential, lifetime=0.01))
        return await connection.lost

    assert isinstance(loop.run(outstay()), AccessDenied)
    assert holder.id not in [each.id for each in site.ask(users.ListCredentials())]


def test_a_gateways_credential_manages_only_what_it_issued(site):
    gateway, other = site.issue(None), site.issue("kim")
    wanted = users.Credential(key=zmq.curve_keypair()[0].decode(), namespace="lee")
    issued = ask(gateway, users.Issue(wanted))
    assert ask(gateway, users.ListCredentials()) == [issued]
    for more in (replace(wanted, namespace=None), replace(wanted, profiles=("special",)), ask(other, users.WhoAmI())):
        with pytest.raises(AccessDenied):
            ask(gateway, users.Issue(more))
    with pytest.raises(InvalidRequest, match="no credential"):
        ask(gateway, users.Revoke(other.id))
    files = Path(site.env["RAYKERNELS_HOME"], "state")
    assert list(files.rglob(f"{issued.id}.json"))
    assert [each.id for each in site.ask(users.Revoke(gateway.id))] == [gateway.id, issued.id]
    assert not list(files.rglob(f"{issued.id}.json"))
