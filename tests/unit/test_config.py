"""Sizes, durations and the config file, as people write them."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykernels import InvalidRequest, config, units
from raykernels.model import Request
from raykernels.wire import calls
from raykernels.wire.service import Settings


@pytest.mark.parametrize(
    ("text", "size"),
    {
        **dict.fromkeys(["4Gi", "4GiB", "4 GiB", "4g", "4gb", "4096m", " 4gi "], 4 * 2**30),
        **dict.fromkeys(["4G", "4 GB", "4000M", "4e9", "4000000000", 4e9], 4 * 10**9),
        "512m": 512 * 2**20,
        "1.5Ki": 1536,
        "2k": 2000,
    }.items(),
)
def test_sizes(text, size):
    assert units.parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"), [(5, 5), ("2.5", 2.5), ("90s", 90), ("15m", 900), ("1h30m", 5400), ("1d 2h", 93600)]
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [units.parse_size, units.parse_duration])
@pytest.mark.parametrize("bad", ["", "lots", "-1", -1, "1,5", "nan", float("inf"), True, None, "4 5", "9" * 400])
def test_nonsense_is_refused(parse, bad):
    with pytest.raises(InvalidRequest):
        parse(bad)


@settings(derandomize=True, database=None)
@given(st.integers(10, 10**8), st.integers(1, 2**50))
def test_what_is_shown_can_be_typed_back(seconds, size):
    assert units.parse_duration(units.format_duration(seconds)) == pytest.approx(seconds, rel=0.05)
    assert units.parse_size(units.format_size(size)) == pytest.approx(size, rel=0.05)


FILE = 'park_after = "5m"\n[quotas."команда"]\nkernels = 2\nresources = { memory = "1Gi" }\n'


@pytest.mark.parametrize(
    "saved",
    [FILE.encode(), FILE.encode("utf-8-sig"), FILE.replace("\n", "\r\n").encode(), FILE.replace("2", '"2"').encode()],
)
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (file := tmp_path / "config.toml").write_bytes(saved)
    read = config.load(file)
    quota = read.quota(Request(namespace="команда"))
    assert (read.park_after, quota.kernels, quota.resources) == (300, 2, {"memory": 2**30})
    assert read.quota(Request(namespace="other")).kernels is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("park_aftr = 1", "at the top level: unknown key `park_aftr`"),
        ("[pool]\nspare = 1", "at pool: unknown key `spare`. Known here: spares, burst, nodes, linger"),
        ("[groups.a]\nquota = { kernel = 1 }", "at groups.a.quota: unknown key `kernel`"),
        ("[profiles.a]\nisolation = 'SANDBOX'", "at profiles.a.isolation: this must be .*'sandbox'.*, not 'SANDBOX'"),
        ("[relay]\nadvertise = 'head'", "at relay.advertise: write it as host:port"),
        ("pool = 3", "at pool: Expected"),
        ("[pool]\nspares = -1", "at pool.spares"),
        ('idle_timeout = "soon"', "at idle_timeout: .* not 'soon'"),
        ("[profiles.gpu]\nresources = { gpu = 1 }", "at profiles.gpu.resources: .* Did you mean 'GPU'"),
        ("[profiles.a]\nresources = { CPU = 4 }\nmax = { CPU = 2 }", "above its own max"),
        ("version = 2", "at version"),
        ("a = = 1", "line 1"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, words):
    (file := tmp_path / "config.toml").write_text(text)
    with pytest.raises(InvalidRequest, match=words):
        config.load(file)


def test_a_key_from_a_later_release_is_ignored_between_actors():
    ours = Settings(config.parse({"pool": {"spares": 7}, "profiles": {"a": {}}}), "1.0", "build")
    sent = msgspec.msgpack.decode(calls.encode(ours))
    for section in (sent["config"], sent["config"]["pool"], sent["config"]["profiles"]["a"]):
        section["from_a_later_release"] = 1
    assert calls.decode(calls.encode(sent), Settings) == ours
