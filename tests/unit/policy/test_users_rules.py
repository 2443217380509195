"""What a holder may ask, tokens, the gateway's options and its framing. No cluster is needed."""

import json
import re
import struct
from pathlib import Path

import pytest
import zmq
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from jupyter_server.services.kernels.connection import base

from raykernels import AccessDenied, InvalidRequest, QuotaExceeded, RayKernelsError, config
from raykernels.cli import cli
from raykernels.client.discovery import access
from raykernels.gateway import framing
from raykernels.model import ISOLATIONS, Grant, Request, check_name
from raykernels.net.connection import Keys
from raykernels.policy import credentials
from raykernels.wire.calls import ProtocolError
from raykernels.wire.session import Channel

seeded = settings(derandomize=True, deadline=None, max_examples=100)
SITE = config.parse(
    {
        "quotas": {"default": {"kernels": 1}, "boss": {"kernels": 9}},
        "groups": {
            "Vision Lab": {"profiles": ["gpu"], "quota": {"kernels": 2}},
            "staff": {"profiles": ["joined"], "quota": {"kernels": 3}},
        },
        "profiles": {
            "small": {"resources": {"memory": "1Gi"}, "max": {"CPU": 2}},
            "gpu": {"resources": {"GPU": 1}},
            "bare": {"isolation": "process"},
            "joined": {"ray": True},
            "unlisted": {"ray": True},
            "alone": {"isolation": "node"},
        },
    }
)
ANYONE = Grant("id")


def resolve(grant=ANYONE, site=SITE, **fields):
    return credentials.resolve(Request(**{"namespace": "al", "name": "k", **fields}), grant, site)


def test_a_profile_that_gives_more_away_is_offered_only_where_it_is_named():
    assert credentials.profiles(ANYONE, SITE) == ["small", "alone"]
    assert credentials.profiles(Grant("id", groups=("staff", "other")), SITE) == ["small", "alone", "joined"]
    assert credentials.profiles(Grant("id", ("bare", "removed"), ("staff",)), SITE) == ["bare"]
    assert resolve(Grant("id", ("bare",))).isolation == "process"
    assert (resolve().profile, resolve().isolation) == ("small", "sandbox")
    with pytest.raises(AccessDenied, match="allows none"):
        resolve(Grant("id", ("removed",)))


def test_whose_quota_applies():
    def kernels(namespace, *groups):
        return SITE.quota(resolve(Grant("id", groups=groups), namespace=namespace)).kernels

    assert [kernels("al"), kernels("al", "staff"), kernels("al", "staff", "Vision Lab")] == [1, 3, 2]
    assert kernels("boss", "staff") == 9


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"idle_timeout": 0}, AccessDenied),
        ({"idle_timeout": float("nan")}, AccessDenied),
        ({"idle_timeout": 7201}, AccessDenied),
        ({"isolation": "node"}, AccessDenied),
        ({"label_selector": {"ray.io/node-id": "abc"}}, AccessDenied),
        ({"kernel_name": "../../etc"}, InvalidRequest),
        ({"resources": {"node:__internal_head__": 0.1}}, QuotaExceeded),
        ({"resources": {"CPU": 0}}, QuotaExceeded),
        ({"resources": {"memory": 2**31}}, QuotaExceeded),
    ],
)
def test_what_a_holder_is_refused(fields, error):
    with pytest.raises(error):
        resolve(**fields)


def test_without_profiles_a_holder_asks_for_plain_resources():
    site = config.parse({"quotas": {"default": {"resources": {"licence": 1}}}})
    request = resolve(site=site, resources={"GPU": 2, "licence": 1})
    assert (request.resources, request.isolation) == ({"CPU": 1, "GPU": 2, "licence": 1}, "sandbox")
    with pytest.raises(AccessDenied, match="'TPU'"):
        resolve(site=site, resources={"TPU": 1})
    with pytest.raises(InvalidRequest, match="single-use node"):
        resolve(site=site, resources={"isolated": 1})
    assert resolve(site=config.parse({"isolation": "node"})).isolation == "node"


amounts = st.dictionaries(st.sampled_from(["CPU", "GPU", "memory", "TPU"]), st.sampled_from([0, 0.5, 2, 2**29, 2**33]))


@seeded
@given(st.sampled_from([None, *SITE.profiles]), st.sampled_from([None, *ISOLATIONS]), st.lists(amounts, max_size=4))
def test_no_series_of_requests_leaves_the_profile(profile, isolation, changes):
    try:
        request = resolve(profile=profile, isolation=isolation)
    except AccessDenied:
        assert profile not in (None, "small") or isolation not in (None, "sandbox")
        return
    for change in changes:
        try:
            request = credentials.resized(request, change, None, ANYONE, SITE)
        except RayKernelsError:
            continue
    if request.profile == "alone":
        assert (request.isolation, request.resources) == ("node", {"isolated": 1})
    else:
        assert (request.profile, request.isolation, *request.resources) == ("small", "sandbox", "CPU", "memory")
        assert request.resources["CPU"] <= 2 and request.resources["memory"] <= 2**30


@seeded
@given(st.text())
def test_every_hub_user_has_a_namespace_of_their_own(user):
    namespace = check_name(credentials.namespace_for(user), "")
    assert namespace == user or credentials.namespace_for(namespace) != namespace


def test_a_group_may_name_only_profiles_that_exist():
    with pytest.raises(InvalidRequest, match=r"groups\.a\.profiles: there is no profile 'big'"):
        config.parse({"groups": {"a": {"profiles": ["big"]}}})


def test_the_guides_config_means_what_it_says(tmp_path):
    guide = (Path(__file__).parents[3] / "docs/operators/credentials.md").read_text(encoding="utf-8")
    (file := tmp_path / "config.toml").write_text(re.findall(r"```toml\n(.*?)```", guide, re.S)[0])
    assert credentials.profiles(Grant("id", groups=("vision",)), config.load(file)) == ["small", "gpu"]


def test_a_token_that_was_cut_short_is_refused_without_being_shown():
    keys = Keys(*(key.decode() for key in zmq.curve_keypair()))
    token = access.to_token(("[::1]:1", "head:2"), keys, "zoë")
    assert access.from_token(f" {token}\n") == access.Access(relays=("[::1]:1", "head:2"), keys=keys, namespace="zoë")
    for wrong in [*(token[:end] for end in range(len(token))), token + "é", token * 100]:
        with pytest.raises(InvalidRequest, match="not a whole token") as refusal:
            access.from_token(wrong)
        assert token[10:30] not in str(refusal.value)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("gateway", "does not start without authentication"),
        ("gateway --auth hub", "needs JUPYTERHUB_API_URL and JUPYTERHUB_API_TOKEN"),
        ("gateway --auth token --ip 0.0.0.0", "tokens would cross the network in the clear"),
        ("gateway --auth token --certfile missing.pem", "Cannot use missing.pem"),
        ("gateway --auth token --client-ca ca.pem", "need --certfile"),
        ("gateway --auth token --max-message 9Gi", "--max-message must be"),
        ("gateway --auth token --token-file missing", "Cannot read missing"),
        ("token create", "Name one namespace"),
        ("token create ../al", "is not usable"),
        ("token create al --relay nowhere", "host:port"),
        ("token revoke", "Give ids"),
        ("login hello", "not a whole token"),
        ("start one --name other", "two names"),
    ],
)
def test_a_command_refuses_before_it_looks_for_a_cluster(command, complaint):
    result = CliRunner().invoke(cli, command.split(), env={"RAYKERNELS_CLUSTER": "never-saved"})
    assert result.exit_code == 1 and complaint in result.output


@seeded
@given(st.dictionaries(st.text(), st.text(), max_size=3), st.lists(st.binary(), max_size=3))
def test_framing_agrees_with_jupyters(content, buffers):
    header = {"msg_type": "comm_msg", "msg_id": "1"}
    parts = [*(json.dumps(part).encode() for part in (header, {}, {}, content)), *buffers]
    frame = framing.write(Channel.SHELL, [b"", *parts], v1=False)
    theirs = base.deserialize_binary_message(frame) if buffers else json.loads(frame)
    assert (theirs["content"], theirs["buffers"], theirs["channel"]) == (content, buffers, "shell")
    for v1 in (False, True):
        assert framing.read(framing.write(Channel.STDIN, [b"", *parts], v1=v1), v1=v1) == (Channel.STDIN, parts)


@seeded
@given(st.binary() | st.text(), st.booleans())
def test_a_frame_that_is_no_message_is_refused(frame, v1):
    with pytest.raises(ProtocolError):
        framing.read(frame, v1=v1)


def test_a_small_frame_cannot_stand_for_a_huge_message():
    text = json.dumps({"header": {"msg_type": "comm_msg"}}).encode()

    def frame(*more):
        start = 4 * (len(more) + 3)
        return struct.pack(f"!{len(more) + 3}I", len(more) + 2, start, start + len(text), *more) + text

    assert len(framing.read(frame(), v1=False)[1]) == 5
    with pytest.raises(ProtocolError):
        framing.read(frame(*[0, 10**6] * 100), v1=False)
