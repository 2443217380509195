"""The keys that commands of release 0.1 put together for `--json`. `test_surface.py` pins those of types."""

import json

from click.testing import CliRunner

from raykernels.cli import cli

CREDENTIAL = {"id", "namespace", "profiles", "groups", "label", "created", "expires", "issuer", "hub_token", "revoked"}


def printed(*arguments):
    done = CliRunner().invoke(cli, [*arguments, "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_the_commands_about_a_kernel(start):
    name = start(num_cpus=0.1).name
    explained = printed("explain", name)
    assert explained["kernel"]["name"] == name
    assert explained["story"][0].keys() >= {"time", "text"}
    assert name in [info["name"] for info in printed("ls")]
    assert printed("stop", name)[0]["name"] == name


def test_the_commands_about_credentials(cluster):
    created = printed("token", "create", "pinned")
    try:
        assert created.keys() >= {*CREDENTIAL, "token"}
        assert printed("token", "ls", "--namespace", "pinned")[0].keys() >= CREDENTIAL
        assert printed("login", created["token"], "--name", "pinned").keys() >= {*CREDENTIAL, "saved_as"}
        assert printed("down", "--forget", "--cluster", "pinned").keys() >= {"notes"}
    finally:
        revoked = printed("token", "revoke", created["id"])
    assert revoked[0].keys() >= CREDENTIAL


def test_install(tmp_path):
    assert printed("install", "pinned", "--prefix", str(tmp_path)).keys() >= {"name", "path", "display_name"}
