"""A real Kubernetes control plane on loopback, and stand-ins for what cannot run here: the operator and the kubelet."""

import base64
import contextlib
import http.server
import json
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import httpx2
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support import RAY, Node, free_port, until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager")
AUTOSCALER = """
import sys
from ray.autoscaler._private.kuberay import node_provider, run_autoscaler
node_provider.IN_CLUSTER_TOKEN_PATH = sys.argv[1]
run_autoscaler.run_kuberay_autoscaler(*sys.argv[2:])
"""


def kuberay_data():
    if not (folder := os.environ.get("RAYKERNELS_TEST_KUBERAY")):
        pytest.skip("set RAYKERNELS_TEST_KUBERAY to a folder with KubeRay's ray.io_rayclusters.yaml and samples/")
    return Path(folder)


def path_of(kind, namespace=None, name=None):
    groups = {
        "RayCluster": "ray.io",
        "NetworkPolicy": "networking.k8s.io",
        "PodDisruptionBudget": "policy",
        "PriorityClass": "scheduling.k8s.io",
        "CustomResourceDefinition": "apiextensions.k8s.io",
        **dict.fromkeys(["Role", "RoleBinding"], "rbac.authorization.k8s.io"),
    }
    plural = {"NetworkPolicy": "networkpolicies", "PriorityClass": "priorityclasses"}.get(kind, f"{kind.lower()}s")
    root = f"/apis/{groups[kind]}/v1" if kind in groups else "/api/v1"
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))


class ControlPlane:
    """etcd, the API server and the controller manager. Its methods act as the administrator."""

    def __init__(self):
        self.crd = kuberay_data() / "ray.io_rayclusters.yaml"
        self._programs = {
            name: shutil.which(name, path=os.environ.get("RAYKERNELS_TEST_KUBE_BIN")) for name in PROGRAMS
        }
        if missing := [name for name, found in self._programs.items() if not found]:
            pytest.skip(f"{', '.join(missing)} must be on PATH or in RAYKERNELS_TEST_KUBE_BIN")
        self.folder = Path(tempfile.mkdtemp(prefix="rk-kube-", dir="/tmp"))
        self.port, self.token = free_port(), os.urandom(16).hex()
        self.address, self.authority = f"https://127.0.0.1:{self.port}", self.folder / "certs/apiserver.crt"
        self._processes = []

    def _run(self, name, *arguments):
        with (self.folder / f"{name}.log").open("w") as log:
            env = {**os.environ, "GOGC": "400"}  # memory for CPU time
            self._processes.append(
                subprocess.Popen([self._programs[name], *arguments], stdout=log, stderr=log, env=env)
            )

    def start(self):
        store, peer, key = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", self.folder / "key"
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        signer = ec.generate_private_key(ec.SECP256R1())
        key.write_bytes(signer.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, plain))
        (tokens := self.folder / "tokens").write_text(f"{self.token},admin,1,system:masters\n")
        urls = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}", f"--listen-peer-urls={peer}"]
        self._run("etcd", f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync", *urls)
        self._run(
            "kube-apiserver",
            *(f"--etcd-servers={store}", f"--cert-dir={self.authority.parent}", f"--secure-port={self.port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--authorization-mode=RBAC", f"--token-auth-file={tokens}", "--service-cluster-ip-range=10.96.0.0/16"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--service-account-issuer=https://kubernetes.default.svc",
            "--enable-priority-and-fairness=false",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        )

        def ready():
            assert self._processes[1].poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
            with contextlib.suppress(OSError, httpx2.TransportError), self.client(self.token) as client:
                return client.get("/readyz").is_success

        until(ready, 200, "the API server")
        self.http = self.client(self.token)
        self.admin = self.kubeconfig("admin", self.token)

    def install_kuberay(self):
        self.apply(yaml.load(self.crd.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        until(lambda: self.http.get("/apis/ray.io/v1").is_success and self.http.get(path_of("RayCluster")).is_success)
        # Only now, or its garbage collector would take half a minute to learn of RayClusters.
        options = ["--controllers=garbagecollector,serviceaccount", "--leader-elect=false", "--secure-port=0"]
        self._run("kube-controller-manager", f"--kubeconfig={self.admin}", *options)
        until(lambda: self.get("ServiceAccount", "default", "default"), what="the controller manager")

    def close(self):
        if hasattr(self, "http"):
            self.http.close()
        for process in reversed(self._processes):
            process.kill()
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def client(self, token):
        trust, headers = ssl.create_default_context(cafile=self.authority), {"Authorization": f"Bearer {token}"}
        return httpx2.Client(base_url=self.address, verify=trust, headers=headers, timeout=60, trust_env=False)

    def kubeconfig(self, name, token, namespace="default", address=None):
        cluster = {"server": address or self.address, "certificate-authority": str(self.authority)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "current-context": "test",
        }
        (file := self.folder / f"{namespace}-{name}.kubeconfig").write_text(json.dumps(config))
        return str(file)

    def token_of(self, namespace, account):
        answer = self.http.post(path_of("ServiceAccount", namespace, f"{account}/token"), json={"spec": {}})
        return answer.raise_for_status().json()["status"]["token"]

    def get(self, kind, namespace, name):
        answer = self.http.get(path_of(kind, namespace, name))
        return None if answer.status_code == 404 else answer.raise_for_status().json()

    def list(self, kind, namespace):
        return self.http.get(path_of(kind, namespace)).raise_for_status().json()["items"]

    def apply(self, body):
        path = path_of(body["kind"], body["metadata"].get("namespace"), body["metadata"]["name"])
        options = {"fieldManager": "kubectl", "fieldValidation": "Strict", "force": "true"}
        answer = self.http.patch(
            path, json=body, params=options, headers={"Content-Type": "application/apply-patch+yaml"}
        )
        assert answer.is_success, answer.text
        return answer.json()

    def patch(self, kind, namespace, name, change):
        headers = {"Content-Type": f"application/{'json' if isinstance(change, list) else 'merge'}-patch+json"}
        return self.http.patch(path_of(kind, namespace, name), json=change, headers=headers)

    def delete(self, kind, namespace, name):
        self.http.delete(path_of(kind, namespace, name))


@contextlib.contextmanager
def flaky_proxy(plane, token, fault):
    """The address of a proxy to the API server. `fault(method, path)` may give a status to answer with, or "drop"."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (status := fault(self.command, self.path)) == "drop":
                return
            content = b"Too many requests"
            if not status:
                headers = {"Content-Type": self.headers.get("Content-Type", "application/json")}
                answer = upstream.request(self.command, self.path, content=body, headers=headers)
                status, content = answer.status_code, answer.content
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PATCH = do_DELETE = forward

        def log_message(self, *arguments):
            pass

    with plane.client(token) as upstream, http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


class Operator:
    """Keeps Pod objects in line with one RayCluster, as KubeRay does. Its head only claims to serve."""

    keys, pause = None, 0.1

    def __init__(self, plane, namespace, name):
        self.plane, self.namespace, self.name = plane, namespace, name
        self.pods, self._failed, self._error, self._told = {}, False, None, None
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._loop)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()
        for name in list(self.pods):
            self.stop(name)
        if self._error:
            raise self._error

    def _loop(self):
        try:
            while not self._stop.wait(self.pause):
                self._reconcile()
        except Exception as error:
            self._error = error

    def _remove(self, name):
        self.stop(name)
        self.plane.delete("Pod", self.namespace, name)
        del self.pods[name]

    def _reconcile(self):
        live = self.plane.get("RayCluster", self.namespace, self.name)
        if (
            not live
            or live["spec"].get("suspend")
            or any(of != live["metadata"]["uid"] for of, _ in self.pods.values())
        ):
            for name in list(self.pods):
                self._remove(name)
            return
        head = {**live["spec"]["headGroupSpec"], "groupName": "headgroup", "replicas": 1}
        for group in (head, *live["spec"]["workerGroupSpecs"]):
            for name in self.pods.keys() & group.get("scaleStrategy", {}).get("workersToDelete", []):
                self._remove(name)
            present = [
                pod for _, pod in self.pods.values() if pod["metadata"]["labels"]["ray.io/group"] == group["groupName"]
            ]
            if len(present) < group["replicas"] and not self._create(live, group, group is head):
                return
        self.tend()

    def _create(self, live, group, head):
        owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": self.name, "uid": live["metadata"]["uid"]}
        labels = {"ray.io/cluster": self.name, "ray.io/group": group["groupName"], **group.get("labels", {})}
        labels |= {
            "ray.io/node-type": "head" if head else "worker",
            **group["template"].get("metadata", {}).get("labels", {}),
        }
        metadata = {"generateName": f"{self.name}-{group['groupName']}-", "labels": labels, "ownerReferences": [owner]}
        made = self.plane.http.post(path_of("Pod", self.namespace), json={**group["template"], "metadata": metadata})
        if not made.is_success:
            if not self._failed:
                event = {"type": "Warning", "reason": f"FailedToCreate{'Head' if head else 'Worker'}Pod"}
                event |= {"message": made.json()["message"], "involvedObject": {**owner, "namespace": self.namespace}}
                event["metadata"] = {"generateName": f"{self.name}."}
                self.plane.http.post(path_of("Event", self.namespace), json=event).raise_for_status()
            self._failed = True
            return False
        name = (pod := made.json())["metadata"]["name"]
        self.pods[name] = owner["uid"], pod
        if not self.start(pod, group, head):
            self._remove(name)  # as KubeRay does with a pod that has failed
            return False
        container = {
            "name": "ray",
            "image": "",
            "imageID": "",
            "ready": True,
            "restartCount": 0,
            "state": {"running": {}},
        }
        status = {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [container],
        }
        self.plane.patch("Pod", self.namespace, f"{name}/status", {"status": status})
        if head:
            ready = {"type": "HeadPodReady", "status": "True", "reason": "HeadPodRunningAndReady", "message": ""}
            ready["lastTransitionTime"] = pod["metadata"]["creationTimestamp"]
            self.plane.patch("RayCluster", self.namespace, f"{self.name}/status", {"status": {"conditions": [ready]}})
        return True

    def start(self, pod, group, head):
        if head:
            self.head_uid, self.report = pod["metadata"]["uid"], {}
        return True

    def tend(self):
        from raykernels.kuberay.steward import digest

        if settings := self.plane.get("ConfigMap", self.namespace, f"{self.name}-settings"):
            report = {"pod": self.head_uid, "settings": digest(settings["data"]["settings.json"]), "keys": self.keys}
            data = {"report": base64.b64encode(json.dumps(report | self.report).encode()).decode()}
            if data != self._told:
                made = self.plane.patch("Secret", self.namespace, f"{self.name}-access", {"data": data}).is_success
                self._told = data if made else None

    def stop(self, name):
        pass


class RayOperator(Operator):
    """Also runs each pod's command as a process, with the options that KubeRay gives Ray, and Ray's own autoscaler."""

    pause = 0.5

    def __init__(self, plane, namespace, name):
        super().__init__(plane, namespace, name)
        self.folder, self.processes = plane.folder / namespace, {}
        self.folder.mkdir()

    def _spawn(self, pod, part, command, env):
        with (self.folder / f"{pod}-{part}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, env=env, cwd=self.folder, start_new_session=True, **streams)
        self.processes.setdefault(pod, []).append(process)
        return Path(log.name), process

    def start(self, pod, group, head):
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        if head:
            self.address = f"127.0.0.1:{free_port()}"
        resources = dict(group["resources"])
        options = {
            "num-cpus": resources.pop("CPU"),
            "num-gpus": resources.pop("GPU", 0),
            "memory": resources.pop("memory"),
        }
        options["resources"] = f"'{json.dumps({key: float(amount) for key, amount in resources.items()})}'"
        options["labels"] = ",".join(f"{key}={label}" for key, label in group.get("labels", {}).items())
        options |= {
            "node-ip-address": "127.0.0.1",
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": 0,
        }
        if head:
            options |= {"port": self.address.split(":")[1], "ray-client-server-port": free_port()}
            options |= {"include-dashboard": "false", "temp-dir": self.plane.folder / "ray"}
        else:
            options["address"] = self.address
        flags = " ".join(f"--{key}={value}" for key, value in (options | group["rayStartParams"]).items())
        line = f"{shlex.join(RAY)} start --block --disable-usage-stats {'--head --no-monitor' * head} {flags}"
        env = {key: value for key, value in os.environ.items() if not key.startswith(("RAYKERNELS_", "KUBECONFIG"))}
        env |= {entry["name"]: entry.get("value", pod["metadata"]["uid"]) for entry in container["env"]}
        env |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAYKERNELS_HOME": str(self.folder / "home"),
            "RAY_ADDRESS": self.address,
            "RAY_CLUSTER_NAME": self.name,
            "RAY_CLOUD_INSTANCE_ID": name,
            "RAY_NODE_TYPE_NAME": group["groupName"],
            "RAY_enable_autoscaler_v2": "true",
            "RAY_enable_metrics_collection": "0",
            "TEST_RAY_WITHOUT": "client logs metrics",
            "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
            "REPORTER_UPDATE_INTERVAL_MS": "600000",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        if head:
            token = self.plane.token_of(self.namespace, pod["spec"]["serviceAccountName"])
            env["KUBECONFIG"] = self.plane.kubeconfig("head", token, self.namespace)
            # KubeRay puts Ray's line where `true` is. Apart, a busy machine starts Ray before it gives up.
            self._spawn(name, "steward", ["bash", "-c", f"{' '.join(container['command'])} && true"], env)
        log, process = self._spawn(name, "ray", ["bash", "-c", line], env)
        until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120, f"{name} started")
        if process.poll() is not None:
            return False
        if head:
            (file := self.folder / "token").write_text(token)
            env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT_HTTPS": str(self.plane.port)}
            env |= {"RAY_KUBERAY_CA_CERT_PATH": str(self.plane.authority), "RAY_HEAD_POD_NAME": name}
            env["AUTOSCALER_UPDATE_INTERVAL_S"] = "1"
            command = [sys.executable, "-c", AUTOSCALER, str(file), self.name, self.namespace, self.address]
            self._spawn(name, "autoscaler", command, env)
        return True

    def tend(self):
        pass

    def stop(self, name):
        for process in self.processes.pop(name, []):
            Node(process, name).kill()
            # The steward is no child of the shell, but is in the group that we made for it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def logs(self):
        logs = [*sorted(self.folder.glob("*.log")), *self.plane.folder.glob("ray/session_latest/logs/raylet.err")]
        return "\n".join(f"== {log.name}\n{log.read_text()[-3000:]}" for log in logs)
