"""The cluster's file, what is rendered from it, `kube check` and the deployment files. No cluster is needed."""

import copy
import json
import pkgutil
import re
import shlex
from pathlib import Path

import pytest
import yaml
from jupyter_client.kernelspec import KernelSpecManager

pytest.importorskip("lightkube", reason="the extra `kuberay` is not installed")

from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from kube_support import kuberay_data
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from support import python

from raykernels import config, kuberay
from raykernels.cli import cli
from raykernels.cluster.private import autoscaler
from raykernels.errors import InvalidRequest
from raykernels.kuberay import steward
from raykernels.kuberay.starter import STARTER
from raykernels.units import parse_size

DEPLOY = Path(__file__).parents[3] / "deploy"
GIB = 2**30
SMALL = "name: k\nnamespace: ray\nimage: img:1\ngroups:\n  a:\n    max: 3\n"


def kube(*arguments):
    return CliRunner().invoke(cli, ["kube", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (file := tmp_path / "cluster.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return save


def groups_of(cluster):
    return [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]


@pytest.mark.parametrize("release", ["1.3", "1.4", "1.5.0", "1.7", "1.10"])
def test_rays_autoscaler_reads_the_resources_that_we_meant(saved, release):
    cluster = kuberay.render(saved(f"{STARTER}kuberay: {release}\n"))[-1]
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    near = lambda gib: pytest.approx(0.6 * gib * GIB, rel=0.001)  # noqa: E731
    assert {name: (kind["resources"], kind["min_workers"], kind["max_workers"]) for name, kind in types.items()} == {
        "headgroup": ({"CPU": 0, "memory": near(8)}, 0, 0),
        "cpu": ({"CPU": 8, "memory": near(32)}, 1, 10),
        "gpu": ({"CPU": 8, "GPU": 1, "fast_disk": 1, "memory": near(64)}, 0, 4),
        "isolated": ({"CPU": 0, "isolated": 1, "memory": near(8)}, 0, 20),
    }
    ours = autoscaler.parse(steward.node_types(cluster["spec"]))
    assert [kind.resources for kind in ours] == [kind["resources"] for kind in list(types.values())[1:]]
    assert [found for found in kuberay.check(cluster) if found.check != "spec"] == []
    gpu = groups_of(cluster)[2]
    if release in ("1.3", "1.4"):
        assert "resources" not in gpu
        assert shlex.split(gpu["rayStartParams"]["resources"]) == ['{"fast_disk": 1}']
    else:
        assert types["gpu"]["labels"] == {"raykernels.io/group": "gpu"}
    assert ("authOptions" in cluster["spec"]) == (release in ("1.7", "1.10"))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(512 * 2**20, 2**42), st.none() | st.floats(0.31, 0.79))
def test_shared_memory_holds_the_store_and_both_fit_the_pod(memory, share):
    file = yaml.safe_load(SMALL)
    file["groups"]["a"] |= {"memory": memory, "object_store": share and int(share * memory)}
    group = groups_of(kuberay.render(file)[-1])[1]
    shm = parse_size(group["template"]["spec"]["volumes"][0]["emptyDir"]["sizeLimit"])
    assert 0.3 * memory <= int(group["rayStartParams"]["object-store-memory"]) < 0.95 * shm
    assert 0 < int(group["resources"]["memory"]) == memory - shm
    assert parse_size(group["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]) == memory


def test_a_worker_drains_for_nearly_all_of_its_pods_grace(saved):
    [group] = kuberay.render(saved(f"{SMALL}termination_grace: 10m\n"))[-1]["spec"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == 600
    assert {"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": "595"} in pod["containers"][0]["env"]


def test_profiles_reach_the_service_and_jupyter(saved, tmp_path):
    file = saved(STARTER + "service:\n  park_after: 5m\n  quotas: {default: {kernels: '3'}}\n")
    (made,) = [each for each in kuberay.render(file) if each["kind"] == "ConfigMap"]
    service = config.parse(json.loads(made["data"]["settings.json"])["service"])
    assert (service.park_after, service.quotas["default"].kernels) == (300, 3)
    private = service.profiles["private"]
    assert (private.isolation, private.label_selector) == ("node", {"raykernels.io/group": "isolated"})
    listed = json.loads(kube("kernelspecs", file, "--prefix", tmp_path, "--json").stdout)
    assert [each["name"] for each in listed] == ["kernels-small", "kernels-gpu", "kernels-private"]
    spec = json.loads(Path(listed[1]["path"], "kernel.json").read_text())
    assert spec["display_name"] == "1 GPU, 16 GiB (kernels)"
    assert {"--profile gpu", "--cluster kernels"} <= set(
        re.findall(r"--\S+ \S+", " ".join(spec["argv"]).replace("=", " "))
    )


def test_native_syntax_is_merged_and_typed_as_kubernetes_wants(saved):
    extra = """\
    gpus: 1
    pod:
      spec:
        securityContext: {runAsUser: "2000"}
        tolerations: [{key: spot, operator: Exists}]
        volumes: [{name: scratch, hostPath: {path: /mnt}}, {name: s, secret: {secretName: s, defaultMode: 0440}}]
        containers:
          - {name: side, image: side}
          - {name: ray, env: [{name: N, value: 010}], resources: {requests: {cpu: 1}}}
pod:
  metadata: {labels: {team: no}}
  spec: {containers: [{name: ray, args: [. /setup]}]}
"""
    head, worker = (group["template"] for group in groups_of(kuberay.render(saved(SMALL + extra))[-1]))
    assert head["metadata"]["labels"] == worker["metadata"]["labels"] == {"team": "no"}
    assert head["spec"]["containers"][0]["command"][:2] == [". /setup", "&&"]
    pod = worker["spec"]
    ray, side = pod["containers"]
    assert (ray["image"], side["name"], ray["env"][1:]) == ("img:1", "side", [{"name": "N", "value": "010"}])
    assert ray["resources"]["requests"] == {"cpu": "1", "memory": "8Gi", "nvidia.com/gpu": "1"}
    assert (pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsNonRoot"]) == (2000, True)
    assert [each["key"] for each in pod["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert pod["volumes"][1] == {"name": "scratch", "hostPath": {"path": "/mnt"}}
    assert pod["volumes"][2]["secret"]["defaultMode"] == 0o440


def test_the_file_reads_the_same_however_it_is_saved(saved):
    expected = kuberay.render(saved(STARTER))
    quoted = re.sub(r"\b(cpus|min|max|gpus|CPU|fast_disk|isolated): (\d+|true)", r'\1: "\2"', STARTER)
    anchored = STARTER.replace("  cpu:\n", "  cpu: &cpu\n").replace(
        "gpu:\n    cpus: 8\n", "gpu:\n    <<: *cpu\n    min: 0\n"
    )
    for content in (
        STARTER.replace("\n", "\r\n").encode("utf-8-sig"),
        STARTER.encode("utf-16"),
        f"---\n{quoted}---\n",
        anchored,
        STARTER.replace("32Gi", "32 GiB").replace("max: 10", "max: 010").replace("cpus: 8", "cpus: 8.0"),
        json.dumps(yaml.safe_load(STARTER)),
    ):
        assert kuberay.render(saved(content)) == expected, content


@pytest.mark.parametrize(
    ("extra", "problem"),
    [
        ("    gpu: 1", r":7, at groups.a.gpu: there is no such key. Did you mean gpus\?"),
        ("    max: 4", ":7, at groups.a.max: this key is given twice"),
        ("    min: 5", r":7, at groups.a.min: min \(5\) is above max \(3\)"),
        ("    min: -1", "0 or more"),
        ("termination_grace: 5", "termination_grace: .*from 30s"),
        ("fault_tolerance: {backend: redis}", "give Redis's `address`"),
        ("fault_tolerance: {backend: redis, address: 'u:secret@redis:1'}", "Its password goes in"),
        ("fault_tolerance: {backend: rocksdb, address: 'redis:1'}", "fault_tolerance.address: this is not for rocksdb"),
        ("kuberay: '1.5'\nfault_tolerance: {backend: rocksdb}", "needs KubeRay 1.7"),
        ("    memory: 32", "groups.a.memory: this is 32 B.*Give a unit"),
        ("    memory: lots", ":7, at groups.a.memory: .*must be a size"),
        ("    cpus: 1.5", "counts a node's CPUs whole"),
        ("    object_store: 1Gi", "12% of the pod's memory"),
        ("    isolated: banana", "true or false, not 'banana'"),
        ("    resources: {x: 0.5}", "resources.x: this must be a whole number"),
        ("    resources: {cpu: 1}", "own `cpus`"),
        ("    resources: {biggpu: 1}", "would count this as GPUs"),
        ('    resources: {"a\'; b": 1}', "a resource's name has"),
        ("    labels: {a: 'b c'}", "labels.a"),
        ("    pod: {spec: {nodeselector: {}}}", r"pod.spec.nodeselector: .*Did you mean nodeSelector\?"),
        ("    pod: {spec: {containers: [{name: ray-worker}]}}", r"containers\[0\].name: .* called `ray`"),
        ("    pod: {spec: {containers: [{name: ray, resources: {limits: {memory: 1Gi}}}]}}", "own `memory`"),
        ("    pod: {spec: {containers: [{name: ray, args: [ray start]}]}}", "ignores the group's sizes"),
        ("    pod: {spec: {volumes: [{name: shm, emptyDir: {}}]}}", ":5, at groups.a: /dev/shm is on disk"),
        ("pod: {spec: {restartPolicy: Always}}", "needs Never"),
        ("pod: {spec: {serviceAccountName: x}}", "head needs its own account"),
        ("head: {image: 'rayproject/ray:2.53.0'}\nray: 2.61.0", "This is Ray 2.53.0, and rayVersion says 2.61.0"),
        ("profiles: {p: {resources: {GPU: 1}}}", "profiles.p: no group can give CPU=1, GPU=1: a offers CPU=2"),
        ("profiles: {p: {isolation: node}}", "no group is isolated"),
        ("    isolated: true\nprofiles: {p: {group: a, resources: {CPU: 2}}}", "gets all of its pod"),
        ("profiles: {p: {group: b}}", "no group 'b'"),
        ("  b: {}\nprofiles: {p: {group: b}}\nkuberay: 1.4", "sees no labels"),
        ("service: {state_dir: /x}", "set for you"),
        ("service: {pool: {spare: 1}}", r"service.pool.spare: .*spares\?"),
        ("managers: [ada]", r"managers\[0\]"),
        ("version: 2", "must be 1"),
        ("  Big_One: {}", "'Big_One' is not usable"),
        ("\tx: 1", ":7 is not valid YAML"),
        ("---\na: 1", "one YAML document, not 2"),
        ("apiVersion: ray.io/v1", "a Kubernetes manifest"),
        ("profiles: {p: {runtime_env: &x {a: *x}}}", "Use fewer aliases"),
        pytest.param("#" * 2**20, "larger than 1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_place(saved, extra, problem):
    with pytest.raises(InvalidRequest, match=problem):
        kuberay.render(saved(f"{SMALL}{extra}\n"))


def test_yaml_and_a_kustomize_base_hold_the_same_objects(saved, tmp_path):
    file = saved(kube("init").stdout + "pod: {metadata: {annotations: {a: y, b: 1e3, c: 'x: [\"\\n'}}}\n")
    text = kube("render", file).stdout
    assert "a: 'y'" in text and "b: '1e3'" in text  # Kubernetes would read these as a boolean and a number
    assert list(yaml.safe_load_all(text)) == kuberay.render(file)
    for _ in range(2):
        assert kube("render", file, "--part=cluster", "--kustomize", tmp_path / "base").exit_code == 0
    names = yaml.safe_load((tmp_path / "base/kustomization.yaml").read_text())["resources"]
    assert [yaml.safe_load((tmp_path / "base" / name).read_text()) for name in names] == kuberay.render(
        file, part="cluster"
    )
    (tmp_path / "kustomization.yaml").write_text("resources: []\n")
    assert "somebody else's work" in kube("render", file, "--kustomize", tmp_path).stderr
    assert kube("check", file, "--strict").exit_code == 0


def test_check_is_right_about_kuberays_samples():
    expected = {
        "ray-cluster-label-selector.yaml": ["auth", *["versions"] * 4],
        "ray-cluster.auth.yaml": ["head"],
        "ray-cluster.autoscaler-v2.yaml": ["auth"],
        "ray-cluster.autoscaler.yaml": ["auth"],
        "ray-job.resources.yaml": ["head", "auth"],
    }
    for name, checks in expected.items():
        findings = kuberay.check(kuberay_data() / "samples" / name)
        assert [(found.severity, found.check) for found in findings] == [("warn", check) for check in checks], name


MANIFEST = r"""
kind: RayCluster
metadata: {name: theirs}
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template: {spec: {containers: [{image: "rayproject/ray:2.61.0-py311", resources: {limits: {memory: 4Gi}}}]}}
  workerGroupSpecs:
    - maxReplicas: 2
      rayStartParams:
        resources: '"{\"x\": 1}"'
      template:
        spec:
          volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}]
          containers:
            - image: rayproject/ray:2.61.0-py311-gpu
              resources: {limits: {memory: 5Gi}}
              volumeMounts: [{name: shm, mountPath: /dev/shm}]
"""
OLD_FORM = r"""rayStartParams:
        resources: '"{\"x\": 1}"'"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("sizeLimit: 2Gi", "sizeLimit: 64Mi", ("fail", "shm", 16, "64 MiB.*1.5 GiB or more")),
        ("medium: Memory, ", "", ("fail", "shm", 16, "on disk")),
        (r"""'"{\"x\": 1}"'""", """'{"x": 1}'""", ("fail", "resources", 13, "quoted as in")),
        (r"""'"{\"x\": 1}"'""", "{x: 1}", ("fail", "resources", 13, "quoted as in")),
        (r"\": 1}", r"\": 0.5}", ("fail", "resources", 13, "whole numbers")),
        ("- maxReplicas: 2", "- resources: {GPU: '1'}", ("fail", "resources", 13, "refuses this beside")),
        (OLD_FORM, "resources: {x: banana}", ("fail", "resources", 12, "skips 'banana'")),
        (OLD_FORM, "resources: {cpu: '1'}", ("fail", "resources", 12, "Write CPU")),
        ('num-cpus: "0"', "num-cpus: 0", ("fail", "resources", 8, "Quote it")),
        ('num-cpus: "0"', "", ("warn", "head", 7, "all of its machine's CPUs")),
        ("mode: token", "mode: disabled", ("warn", "auth", 6, "can run code")),
        ("  rayVersion: 2.61.0\n", "", ("fail", "auth", 4, "needs a rayVersion")),
        ("2.61.0-py311-gpu", "2.60.0-py311", ("fail", "versions", 18, "Ray 2.60.0, and rayVersion says 2.61.0")),
        ("py311-gpu", "py312", ("fail", "versions", 18, "Python 3.12, and another group has 3.11")),
        ("- maxReplicas: 2", "- maxReplicas: 2\n      minReplicas: 3", ("fail", "spec", 12, "above maxReplicas")),
    ],
)
def test_check_finds_each_fault_and_only_that(saved, old, new, expected):
    assert kuberay.check(saved(MANIFEST)) == []
    (found,) = kuberay.check(file := saved(MANIFEST.replace(old, new)))
    assert (found.severity, found.check, found.line) == expected[:3]
    assert re.search(expected[3], found.message)
    assert kube("check", file).exit_code == (found.severity == "fail")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data())
def test_nonsense_anywhere_gives_a_result_or_a_clear_error(data):
    use, text = data.draw(st.sampled_from([(kuberay.check, MANIFEST), (kuberay.render, STARTER)]))
    inner = document = yaml.safe_load(text)
    while True:
        key = data.draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
        if not (inner[key] and isinstance(inner[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        inner = inner[key]
    inner[key] = copy.deepcopy(data.draw(st.sampled_from([None, "", "é", -1, 1e400, True, [], [1], {}, {"a": [None]}])))
    try:
        assert isinstance(use(document), list)
    except InvalidRequest as error:
        assert str(error).startswith("The description")


def test_without_the_extra_help_works_and_commands_say_what_to_install():
    done = python("""
        import sys
        sys.modules["lightkube"] = None
        from click.testing import CliRunner
        from raykernels.cli import cli
        for line in ("--help", "kube --help", "kube init", "kube up file", "kube render file"):
            result = CliRunner().invoke(cli, line.split(), catch_exceptions=False)
            print(result.exit_code, "kube" in result.stdout, result.stderr.strip())
    """)
    missing = "1 False InvalidRequest: The KubeRay plugin needs lightkube. Run `pip install 'raykernels[kuberay]'`."
    assert done.stdout.splitlines() == ["0 True "] * 3 + [missing] * 2


def test_the_launchers_example_is_valid_and_tells_its_node_types():
    example = yaml.safe_load((DEPLOY / "ray-up.yaml").read_text())
    validate_config(prepare_config(copy.deepcopy(example)))
    assert [kind.resources for kind in autoscaler.parse(example)] == [{"CPU": 8}, {"CPU": 8, "GPU": 1}]


def test_the_hubs_files_use_commands_and_classes_that_exist():
    deployment, _ = yaml.safe_load_all((DEPLOY / "jupyterhub/gateway.yaml").read_text())
    _, name, *options = deployment["spec"]["template"]["spec"]["containers"][0]["command"]
    known = {flag for option in cli.get_command(None, name).params for flag in option.opts}
    assert {option.partition("=")[0] for option in options} <= known
    _, option = yaml.safe_load((DEPLOY / "jupyterhub/values.yaml").read_text())["singleuser"]["cmd"]
    assert issubclass(pkgutil.resolve_name(option.partition("=")[2]), KernelSpecManager)
