"""The plugin against a real API server, with KubeRay's own CRD."""

import itertools
import json
import subprocess
import sys

import pytest
import yaml

pytest.importorskip("lightkube", reason="the extra `kuberay` is not installed")

import msgspec
from click.testing import CliRunner
from jupyter_client.manager import start_new_kernel
from kube_support import ControlPlane, Operator, RayOperator, flaky_proxy, path_of
from support import free_port, until

import raykernels
from raykernels import kuberay
from raykernels.cli import cli
from raykernels.client.discovery import access
from raykernels.errors import AccessDenied, ClusterUnreachable, Infeasible, InvalidRequest, StartTimeout
from raykernels.kuberay import description, manifests, server, watching
from raykernels.kuberay.starter import STARTER
from raykernels.net.connection import Keys

NUMBERS = itertools.count()
Operator.keys = msgspec.to_builtins(Keys("p" * 40, "s" * 40))


def kube(*arguments):
    done = CliRunner().invoke(cli, ["kube", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


@pytest.fixture(scope="module")
def plane():
    plane = ControlPlane()
    try:
        plane.start()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ClusterUnreachable) as plane.without_crd:
            patch.setenv("KUBECONFIG", plane.admin)
            kuberay.up(yaml.safe_load(STARTER))
        plane.install_kuberay()
        yield plane
    finally:
        plane.close()


class Site:
    """A namespace of its own, prepared for `file`. The test then has the rights of the rendered Role and no others."""

    def __init__(self, plane, monkeypatch, **changes):
        self.plane, self.namespace = plane, f"team-{next(NUMBERS)}"
        self.file = yaml.safe_load(STARTER) | {"namespace": self.namespace} | changes
        monkeypatch.setenv("KUBECONFIG", plane.admin)
        kuberay.prepare(self.file)
        self.token = plane.token_of(self.namespace, "kernels-manager")
        monkeypatch.setenv("KUBECONFIG", plane.kubeconfig("manager", self.token, self.namespace))
        until(lambda: self.may(self.token, "get", "rayclusters", "kernels") and self.get("ServiceAccount", "default"))

    def may(self, token, verb, resource, name="", namespace=None):
        group = {"rayclusters": "ray.io", "roles": "rbac.authorization.k8s.io"}.get(resource, "")
        resource, _, part = resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": part, "name": name}
        review = {"spec": {"resourceAttributes": asked | {"namespace": namespace or self.namespace}}}
        path, headers = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", {"Authorization": f"Bearer {token}"}
        return self.plane.http.post(path, json=review, headers=headers).json()["status"]["allowed"]

    def get(self, kind="RayCluster", name="kernels"):
        return self.plane.get(kind, self.namespace, name)

    def groups(self):
        return {group["groupName"]: group for group in self.get()["spec"]["workerGroupSpecs"]}

    def autoscale(self, group, replicas):
        steps = [{"op": "replace", "path": f"/spec/workerGroupSpecs/{group}/replicas", "value": replicas}]
        self.plane.patch("RayCluster", self.namespace, "kernels", steps).raise_for_status()

    def operator(self, kind=Operator):
        return kind(self.plane, self.namespace, "kernels")


@pytest.fixture
def make_site(plane, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYKERNELS_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(watching, "POLL", 0.1)
    monkeypatch.setattr(server, "FIRST_PAUSE", 0.005)
    return lambda **changes: Site(plane, monkeypatch, **changes)


@pytest.fixture
def site(make_site):
    return make_site()


def test_a_missing_crd_is_named(plane):
    plane.without_crd.match("has no RayCluster resource. Install the KubeRay operator")


@pytest.mark.parametrize("sandbox", ["bubblewrap", "bubblewrap-apparmor"])
def test_a_pod_that_allows_bubblewrap_is_accepted_whole(plane, sandbox):
    cluster = kuberay.render(yaml.safe_load(STARTER) | {"sandbox": sandbox})[-1]
    until(lambda: plane.get("ServiceAccount", "default", "default"))
    asked = cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]
    del asked["priorityClassName"]
    pod = {"metadata": {"name": "trial"}, "spec": asked}
    made = plane.http.post(path_of("Pod", "default"), json=pod, params={"dryRun": "All", "fieldValidation": "Strict"})
    assert made.is_success, made.text
    kept = made.json()["spec"]
    assert kept["hostUsers"] is False
    assert kept["containers"][0]["securityContext"]["procMount"] == "Unmasked"
    assert "ephemeral" in kept["volumes"][1]


@pytest.mark.parametrize("release", ["1.7", "1.3"])
def test_what_is_rendered_is_accepted_whole_and_its_pods_meet_the_restricted_standard(plane, release):
    namespace = f"team-{next(NUMBERS)}"
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    plane.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})
    file = yaml.safe_load(STARTER) | {"namespace": namespace, "kuberay": release, "expose": True, "clients": ["hub"]}
    file |= {"scratch": {"shared": True}, "managers": ["User/ada", "Group/ml", "ServiceAccount/hub/notebook"]}
    redis = {"backend": "redis", "address": "redis:6379", "password_secret": "redis"}
    file["fault_tolerance"] = {"backend": "rocksdb", "storage_class": "fast"} if release == "1.7" else redis
    *others, cluster = [plane.apply(each) for each in kuberay.render(file)]
    assert cluster["spec"]["gcsFaultToleranceOptions"].keys() & {"storage", "redisPassword"}
    [budget] = [each["spec"] for each in others if each["kind"] == "PodDisruptionBudget"]
    assert (budget["minAvailable"], budget["selector"]["matchLabels"]["ray.io/node-type"]) == (1, "head")
    until(lambda: plane.get("ServiceAccount", namespace, "default"))
    priorities = []
    for group in (cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]):
        pod = group["template"] | {"metadata": {**group["template"]["metadata"], "name": "trial"}}
        made = plane.http.post(path_of("Pod", namespace), json=pod, params={"dryRun": "All"})
        assert made.is_success, made.text
        priorities.append(made.json()["spec"]["priority"])
    assert priorities[0] > priorities[1] > plane.get("PriorityClass", None, "raykernels-batch")["value"]


def test_the_accounts_can_do_no_more_than_their_jobs(site):
    head = site.plane.token_of(site.namespace, "kernels-head")
    for token in (site.token, head):
        assert site.may(token, "patch", "rayclusters", "kernels")
        assert not site.may(token, "patch", "rayclusters", "kernels", namespace="default")
        for asked in [
            *((verb, "rayclusters", "other") for verb in ("get", "patch", "delete")),
            *(("create", kind) for kind in ("rayclusters", "pods", "pods/exec", "roles", "secrets")),
            *((verb, "pods", "any") for verb in ("patch", "delete")),
            ("list", "secrets"),
            ("get", "secrets", "kernels"),  # Ray's token
        ]:
            assert not site.may(token, *asked), asked
    assert not site.may(head, "delete", "rayclusters", "kernels")
    with pytest.raises(AccessDenied, match=r'rayclusters.ray.io "other" is forbidden.*kube prepare'):
        kuberay.up(site.file, name="other")
    with pytest.raises(AccessDenied):
        kuberay.prepare(site.file)


def test_up_status_scale_and_down_from_the_command_line(site, tmp_path):
    (file := tmp_path / "cluster.yaml").write_text(yaml.safe_dump(site.file, sort_keys=False))
    assert kuberay.status(file).state == "absent"
    with site.operator() as operator:
        done = kube("up", file)
        assert "Created the cluster kernels" in done.stderr
        assert f"http://kernels-head-svc.{site.namespace}.svc:8265" in done.stdout
        assert access.load(access.named("kernels")).relays == (f"kernels-relay.{site.namespace}.svc:10070",)
        assert access.named("kernels").stat().st_mode & 0o077 == 0

        scaled = json.loads(kube("scale", file, "gpu", "--min", 2, "--json").stdout)["groups"][1]
        assert (scaled["name"], scaled["wanted"], scaled["min"], scaled["max"]) == ("gpu", 2, 2, 4)
        until(lambda: [group.ready for group in kuberay.status(file).groups] == [1, 2, 0])
        for arguments, problem in [(("gpu", 9), "above its max"), (("tpu", 1), "has cpu, gpu"), (("gpu",), "Give min")]:
            with pytest.raises(InvalidRequest, match=problem):
                kuberay.scale(file, *arguments)

        operator.report = {"busy": ["ada/train"], "kernels": {"busy": 1}}
        until(lambda: kuberay.status(file).kernels == {"busy": 1})
        with pytest.raises(InvalidRequest, match="busy: ada/train"):
            kuberay.down(file)
        assert "Deleted RayCluster/kernels" in kube("down", file, "--force").stdout
    assert not (site.get() or site.get("Service", "kernels-relay") or access.named("kernels").exists())
    assert "deletionTimestamp" not in site.get("PersistentVolumeClaim", "kernels-state")["metadata"]
    assert kuberay.down(file, volumes=True) == ["PersistentVolumeClaim/kernels-state"]


def test_a_second_up_keeps_the_autoscalers_work_even_if_that_comes_in_between(site, monkeypatch):
    raced = []

    def race(method, path):
        if method == "PATCH" and "rayclusters" in path and "dryRun" not in path:
            raced.append(path)
            if len(raced) == 1:
                site.autoscale(1, 2)

    with site.operator():
        kuberay.up(site.file)
        site.autoscale(0, 3)
        site.file["groups"] = dict(reversed(site.file["groups"].items()))
        site.file["groups"]["cpu"] |= {"max": 7, "memory": "16Gi"}
        with flaky_proxy(site.plane, site.token, race) as address:
            monkeypatch.setenv("KUBECONFIG", site.plane.kubeconfig("proxy", "unused", site.namespace, address))
            status = kuberay.up(site.file)
            assert len(raced) == 2  # a real 409, and the retry
            assert {name: group["replicas"] for name, group in site.groups().items()} == {
                "cpu": 3,
                "gpu": 2,
                "isolated": 0,
            }
            assert site.groups()["cpu"]["maxReplicas"] == 7
            assert status.notes == ["Running pods of cpu stay as they were until `kube down` and `kube up`."]

            del site.file["groups"]["cpu"]
            with pytest.raises(InvalidRequest, match="cpu has left the file but still has 3 pods"):
                kuberay.up(site.file)


def test_throttling_and_dropped_connections_are_retried_and_then_named(site, monkeypatch):
    faults = itertools.cycle([429, "drop", None, 503, None])
    with site.operator(), flaky_proxy(site.plane, site.token, lambda *_: next(faults)) as address:
        monkeypatch.setenv("KUBECONFIG", site.plane.kubeconfig("proxy", "unused", site.namespace, address))
        assert kuberay.up(site.file).state == "ready"
        for fault, problem in [(429, r"overloaded \(429, 6 times\)"), ("drop", f"does not answer at {address}")]:
            faults = itertools.repeat(fault)
            with pytest.raises(ClusterUnreachable, match=problem):
                kuberay.status(site.file)
    monkeypatch.setenv("KUBECONFIG", site.plane.kubeconfig("stale", "expired"))
    with pytest.raises(AccessDenied, match="does not accept these credentials"):
        kuberay.status(site.file)
    monkeypatch.setenv("KUBECONFIG", site.plane.kubeconfig("broken", f"{site.token}\n"))
    with pytest.raises(AccessDenied, match="line break") as raised:
        kuberay.status(site.file)
    assert site.token not in str(raised.value)


def test_a_cluster_made_in_a_jupyter_pod_goes_with_it(site, monkeypatch):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "jupyter-ada", "namespace": site.namespace}}
    site.plane.apply(pod | {"spec": {"containers": [{"name": "lab", "image": "lab"}]}})
    for name, value in {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "JUPYTERHUB_USER": "ada",
        "HOSTNAME": "jupyter-ada",
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidRequest, match="no pod 'jupyter-bob'"):
        kuberay.up(site.file, owner="jupyter-bob")
    with site.operator():
        assert kuberay.up(site.file).owner == "jupyter-ada"
        assert kuberay.up(site.file, owner=False).owner == "jupyter-ada"
    site.plane.delete("Pod", site.namespace, "jupyter-ada")
    kinds = ("RayCluster", "Pod", "Service", "Secret", "ConfigMap", "NetworkPolicy")
    until(lambda: not any(site.plane.list(kind, site.namespace) for kind in kinds))
    assert site.get("PersistentVolumeClaim", "kernels-state")


def test_a_failure_says_what_kubernetes_said(site):
    lines = []
    with pytest.raises(StartTimeout, match=r"for the operator to make the head pod.*Check that the KubeRay operator"):
        kuberay.up(site.file | {"pod": {"spec": {"priorityClassName": "absent"}}}, timeout=0, progress=lines.append)
    assert lines[1:] == ["Waiting for the operator to make the head pod."]
    with site.operator() as operator:
        until(lambda: "no PriorityClass with name absent" in str(kuberay.status(site.file).warnings))
        assert kuberay.up(site.file).state == "ready"  # the old event is not held against the mended file

        operator.report = {"problem": "The volume is full."}
        until(lambda: kuberay.status(site.file).state == "starting")
        with pytest.raises(ClusterUnreachable, match="The service did not start: The volume is full"):
            kuberay.up(site.file)
        kuberay.down(site.file)
    with site.operator(), pytest.raises(ClusterUnreachable, match=r"FailedToCreateHeadPod.*absent.*kube prepare"):
        kuberay.up(site.file | {"pod": {"spec": {"priorityClassName": "absent"}}})


def test_what_is_somebody_elses_is_left_alone(site):
    theirs = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"theirs": "yes"}}
    site.plane.apply(theirs | {"metadata": {"name": "kernels-settings", "namespace": site.namespace}})
    with pytest.raises(InvalidRequest, match="ConfigMap kernels-settings was not made by raykernels"):
        kuberay.up(site.file)
    assert site.get() is None
    assert kuberay.down(site.file) == []
    assert site.get("ConfigMap", "kernels-settings")["data"] == {"theirs": "yes"}


def test_an_older_operator_gets_a_token_that_lasts(make_site):
    site = make_site(kuberay="1.4")
    with site.operator():
        kuberay.up(site.file)
        token = site.get("Secret", "kernels-token")["data"]["auth_token"]
        kuberay.up(site.file)
    assert len(token) > 40 and site.get("Secret", "kernels-token")["data"]["auth_token"] == token


def test_from_the_file_to_a_cell_on_a_pod_of_its_own_to_a_suspended_cluster(make_site, monkeypatch, tmp_path, starter):
    """Ray, its autoscaler and the steward are real, and have the head's rights."""
    for volume in ("STATE", "SCRATCH"):  # there is no kubelet to mount them
        monkeypatch.setattr(description, volume, str(tmp_path / volume.lower()))
    monkeypatch.setattr(watching, "POLL", 1)
    monkeypatch.setattr(manifests, "NODE_TYPES", str(tmp_path / "node-types.json"))
    monkeypatch.setattr(description, "RELAY_PORT", port := free_port())
    monkeypatch.setenv("RAYKERNELS_RELAY", f"127.0.0.1:{port}")
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "share/jupyter"))
    site = make_site(
        head={"cpus": 1, "memory": "1Gi"},
        groups={"alone": {"isolated": True, "cpus": 1, "memory": "1Gi", "max": 2, "resources": {"widget": 1}}},
        profiles={"private": {"group": "alone"}},
        service={"pool": {"spares": 0}, "preemption": {"enabled": False}},
    )

    def pods():
        return [
            pod["metadata"]["name"]
            for pod in site.plane.list("Pod", site.namespace)
            if "-alone-" in pod["metadata"]["name"]
        ]

    with site.operator(RayOperator) as operator:
        try:
            assert kuberay.up(site.file, timeout=180).state == "ready"
            with pytest.raises(Infeasible):
                starter({"GPU": 1}, cluster="kernels", timeout=20)
            assert pods() == []

            kuberay.kernelspecs(site.file, prefix=str(tmp_path))
            manager, client = start_new_kernel(120, kernel_name="kernels-private", cwd=str(tmp_path / "home"))
            try:
                reply = client.execute_interactive("x = 6 * 7", user_expressions={"x": "x"}, timeout=180)
                assert reply["content"]["user_expressions"]["x"]["data"] == {"text/plain": "42"}
                assert [info.isolation for info in raykernels.list_kernels(cluster="kernels")] == ["node"]
                assert len(pods()) == 1
            finally:
                client.stop_channels()
                manager.shutdown_kernel()
            until(lambda: not pods(), what="the pod was removed")
            assert site.groups()["alone"]["replicas"] == 0

            with raykernels.start(name="left", profile="private", detached=True, cluster="kernels") as left:
                left.execute("x = 1")

            # A Ray job keeps the cluster awake, and its end lets it sleep.
            job = "import ray, sys; ray.init(sys.argv[1], logging_level='ERROR'); print(flush=True); input()"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen([sys.executable, "-c", job, operator.address], **pipes) as driver:
                driver.stdout.readline()
                assert kuberay.up(site.file | {"suspend_after": "1s"}).state == "ready"
                driver.communicate(b"\n")
            until(lambda: kuberay.status(site.file).state == "suspended" and not operator.pods)
        except BaseException:
            print(operator.logs())
            raise
    assert (tmp_path / "state/state/keys.json").exists()
    [record] = [json.loads(file.read_text()) for file in tmp_path.glob("state/state/snapshots/*.record")]
    assert (record["info"]["name"], record["notice"]) == ("left", "The cluster was suspended.")
    with site.operator():
        lines = []
        assert kuberay.up(site.file, progress=lines.append).state == "ready"
        assert lines[0].startswith("Resumed")
