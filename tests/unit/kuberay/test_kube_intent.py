"""What `kube check` says of a cluster's file, and how kubeconfigs are merged."""

import os

import pytest
import yaml

pytest.importorskip("lightkube", reason="the extra `kuberay` is not installed")

from raykernels import kuberay
from raykernels.errors import InvalidRequest
from raykernels.kuberay import kubeconfig
from raykernels.kuberay.starter import STARTER

HUB = {"clients": ["hub"], "suspend_after": 0, "sandbox": "landlock"}
LARGE = {"resources": {"memory": "30Gi"}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        (HUB, []),
        ({**HUB, "suspend_after": "4h"}, [("warn", "suspend")]),
        ({**HUB, "sandbox": None}, [("warn", "sandbox")]),
        ({**HUB, "service": {"sandbox": {"method": "bubblewrap"}}}, [("fail", "sandbox")]),
        ({**HUB, "sandbox": None, "service": {"users": {"isolation": "node"}}}, [("warn", "sandbox")]),
        ({"service": {"sandbox": {"on_single_use_nodes": False}}}, [("warn", "sandbox")]),
        ({"profiles": {"large": LARGE}}, [("warn", "profiles")]),
        ({"profiles": {"large": {**LARGE, "group": "gpu"}}}, []),
    ],
)
def test_what_is_unlikely_to_be_meant(changes, expected):
    findings = kuberay.check(yaml.safe_load(STARTER) | changes)
    assert [(found.severity, found.check) for found in findings] == expected


def test_a_ray_that_is_too_old_is_a_failure_and_is_not_rendered():
    file = yaml.safe_load(STARTER) | {"ray": "2.49.2"}
    assert [(found.severity, found.check) for found in kuberay.check(file)] == [("fail", "versions")]
    with pytest.raises(InvalidRequest, match=r"needs 2\.52"):
        kuberay.render(file)


def test_kubeconfigs_are_merged_as_kubectl_merges_them(tmp_path, monkeypatch):
    def entries(kind, **bodies):
        return {f"{kind}s": [{"name": name, kind: body} for name, body in bodies.items()]}

    files = {
        "empty": None,
        "choice": {"current-context": "work", **entries("cluster", big={"server": "https://first"})},
        "keys/users": entries("user", me={"client-certificate": "me.pem", "client-key-data": "a2V5"}),
        "contexts": {
            "current-context": "other",
            **entries("context", work={"cluster": "big", "user": "me"}),
            **entries("cluster", big={"server": "https://second"}),
        },
    }
    (tmp_path / "keys").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(yaml.safe_dump(content))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in ["missing", *files]))
    config = kubeconfig.load(None, tmp_path)
    assert config.cluster.server == "https://first"
    assert config.user.client_cert == str(tmp_path / "keys/me.pem")
    assert (tmp_path / config.user.client_key).read_text() == "key"
