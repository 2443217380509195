"""The Kubernetes objects that make up a cluster."""

from __future__ import annotations

import json
from typing import Any

from .description import MIB, RELAY_PORT, SCRATCH, STATE, Description, FaultTolerance, File, Group, Pods, Volume
from .merging import merged

Object = dict[str, Any]

MANAGED = {"app.kubernetes.io/managed-by": "raykernels"}
CLUSTER_LABEL = "ray.io/cluster"
ISOLATED_LABEL = "raykernels.io/isolated"
RAY_PORTS = {"gcs-server": 6379, "dashboard": 8265, "client": 10001, "metrics": 8080}
NODE_TYPES = "/tmp/raykernels/node-types.json"
STEWARD = "(until python -m raykernels kube steward; do sleep 5; done &)"
"""The operator runs a container's command in the shell that then starts Ray, so this comes up with every head.

A sidecar would not do: under autoscaler v2 no container is restarted.
"""
_CONFINED: Object = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_APPARMOR: dict[str | None, Object] = {
    "bubblewrap": {"type": "Unconfined"},
    "bubblewrap-apparmor": {"type": "Localhost", "localhostProfile": "raykernels-bwrap"},
}
_VERSIONS = {
    "RayCluster": "ray.io/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "PriorityClass": "scheduling.k8s.io/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
}


def api_version(kind: str) -> str:
    return _VERSIONS.get(kind, "v1")


def named(cluster: Description, kind: str, suffix: str = "", **body: Any) -> Object:
    labels = {**MANAGED, "app.kubernetes.io/instance": cluster.name}
    metadata = {"name": cluster.name + suffix, "namespace": cluster.namespace, "labels": labels}
    return {"apiVersion": api_version(kind), "kind": kind, "metadata": metadata, **body}


def quantity(size: int) -> str:
    unit, name = next(pair for pair in ((1024 * MIB, "Gi"), (MIB, "Mi"), (1, "")) if size % pair[0] == 0)
    return f"{size // unit}{name}"


def settings(file: File) -> str:
    """Return the settings that the steward reads, as JSON."""
    wanted = {"version": 1, "suspend_after": float(file.cluster.suspend_after), "service": file.settings}
    return json.dumps(wanted, indent=2, sort_keys=True) + "\n"


def of_cluster(file: File) -> list[Object]:
    """Return all the objects that `up` makes. The RayCluster is last."""
    cluster = file.cluster
    head = {CLUSTER_LABEL: cluster.name, "ray.io/node-type": "head"}
    relay = {"name": "relay", "port": RELAY_PORT, "targetPort": RELAY_PORT, "protocol": "TCP"}
    exposure = "LoadBalancer" if cluster.expose else "ClusterIP"
    return [
        *_claims(cluster),
        named(cluster, "ConfigMap", "-settings", data={"settings.json": settings(file)}),
        named(cluster, "Secret", "-access", type="Opaque"),  # the steward fills it
        named(cluster, "Service", "-relay", spec={"type": exposure, "selector": head, "ports": [relay]}),
        *_policies(cluster),
        _ray_cluster(file),
    ]


def _claims(cluster: Description) -> list[Object]:
    wanted = [("-state", cluster.state, "ReadWriteOnce")]
    if cluster.scratch.shared:
        wanted.append(("-scratch", cluster.scratch, "ReadWriteMany"))
    claims = []
    for suffix, volume, mode in wanted:
        claims.append(named(cluster, "PersistentVolumeClaim", suffix, spec=_claim(volume, mode)))
    return claims


def _claim(volume: Volume, mode: str) -> Object:
    spec: Object = {"accessModes": [mode], "resources": {"requests": {"storage": quantity(volume.size)}}}
    return spec if volume.storage_class is None else {**spec, "storageClassName": volume.storage_class}


def _policies(cluster: Description) -> list[Object]:
    ours = {"podSelector": {"matchLabels": {CLUSTER_LABEL: cluster.name}}}
    names = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": [cluster.namespace, *cluster.clients]}
    ports = [RELAY_PORT, *(RAY_PORTS[name] for name in ("dashboard", "client", "metrics"))]
    ingress: list[Object] = [
        {"from": [ours]},
        {"from": [{"namespaceSelector": {"matchExpressions": [names]}}], "ports": [{"port": port} for port in ports]},
    ]
    if cluster.expose:
        ingress.append({"ports": [{"port": RELAY_PORT}]})
    # A pod for one kernel runs code that is not trusted, which must not borrow its machine's cloud identity.
    outside = [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["169.254.169.254/32"]}}, {"namespaceSelector": {}}]
    alone = {"podSelector": {"matchLabels": {CLUSTER_LABEL: cluster.name, ISOLATED_LABEL: "true"}}}
    return [
        named(cluster, "NetworkPolicy", spec={**ours, "policyTypes": ["Ingress"], "ingress": ingress}),
        named(
            cluster, "NetworkPolicy", "-alone", spec={**alone, "policyTypes": ["Egress"], "egress": [{"to": outside}]}
        ),
    ]


def _token(cluster: Description) -> list[Object]:
    """Return the variables that pass Ray's token from a Secret, for a KubeRay that lacks `authOptions`."""
    if cluster.since(1, 5, 1):
        return []
    secret = {"secretKeyRef": {"name": f"{cluster.name}-token", "key": "auth_token"}}
    return [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "valueFrom": secret}]


def _ray_cluster(file: File) -> Object:
    cluster = file.cluster
    spec: Object = {"rayVersion": cluster.ray, "enableInTreeAutoscaling": True}
    options = spec["autoscalerOptions"] = {"version": "v2"} if cluster.since(1, 4) else dict[str, Any]()
    options["securityContext"] = _CONFINED
    if token := _token(cluster):
        options["env"] = token
    else:
        spec["authOptions"] = {"mode": "token"}
    if cluster.fault_tolerance:
        spec["gcsFaultToleranceOptions"] = _fault_tolerance(cluster.fault_tolerance)
    spec["headGroupSpec"] = _sized(cluster, cluster.head, {}) | {"template": _head(file)}
    spec["workerGroupSpecs"] = [
        {
            "groupName": name,
            "replicas": group.min,
            "minReplicas": group.min,
            "maxReplicas": group.most,
            "idleTimeoutSeconds": min(round(group.idle_timeout), 2**31 - 1),
            **_sized(cluster, group, cluster.labels(name)),
            "template": _worker(file, name, group),
        }
        for name, group in cluster.groups.items()
    ]
    return named(cluster, "RayCluster", spec=spec)


def _fault_tolerance(wanted: FaultTolerance) -> Object:
    if wanted.backend == "rocksdb":
        storage = {"storage": {"storageClassName": wanted.storage_class}} if wanted.storage_class else {}
        return {"backend": "rocksdb", **storage}
    password = {"valueFrom": {"secretKeyRef": {"name": wanted.password_secret, "key": "password"}}}
    return {"redisAddress": wanted.address, **({"redisPassword": password} if wanted.password_secret else {})}


def disruption_budget(cluster: Description) -> Object:
    """Keep the head from being evicted. A worker may be, since its kernels move while its pod terminates."""
    head = {CLUSTER_LABEL: cluster.name, "ray.io/node-type": "head"}
    spec = {"minAvailable": 1, "selector": {"matchLabels": head}, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return named(cluster, "PodDisruptionBudget", "-head", spec=spec)


def _sized(cluster: Description, pods: Pods, labels: dict[str, str]) -> Object:
    declared = pods.ray_resources()
    start = {"object-store-memory": str(pods.store)}
    if cluster.since(1, 5):
        resources = {name: str(amount) for name, amount in declared.items()}
        return {"resources": resources, **({"labels": labels} if labels else {}), "rayStartParams": start}
    for name, option in (("CPU", "num-cpus"), ("GPU", "num-gpus"), ("memory", "memory")):
        if name in declared:
            start[option] = str(declared.pop(name))
    if declared:
        start["resources"] = json.dumps(json.dumps(declared))  # once for Ray, and once for the shell
    if labels:
        start["labels"] = ",".join(f"{key}={value}" for key, value in labels.items())
    return {"rayStartParams": start}


def _template(cluster: Description, pods: Pods, priority: str) -> Object:
    limits = {
        "cpu": f"{round(pods.cpus * 1000)}m" if pods.cpus % 1 else f"{pods.cpus:g}",
        "memory": quantity(pods.memory),
    }
    scratch: Object = {"emptyDir": {"sizeLimit": quantity(cluster.scratch.size)}}
    if cluster.scratch.shared:
        scratch = {"persistentVolumeClaim": {"claimName": f"{cluster.name}-scratch"}}
    elif isinstance(pods, Group) and not pods.isolated and not pods.batch:
        # The kubelet evicts a pod whose emptyDir is too full, with everybody's kernels. A volume only refuses writes.
        scratch = {"ephemeral": {"volumeClaimTemplate": {"spec": _claim(cluster.scratch, "ReadWriteOnce")}}}
    env = _token(cluster)
    if not getattr(pods, "gpus", 0):
        env.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})  # a CUDA image would see all of its node's
    container = {
        "name": "ray",
        "image": pods.image or cluster.image,
        "resources": {"requests": limits, "limits": dict(limits)},
        "env": env,
        "securityContext": _CONFINED,
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "scratch", "mountPath": SCRATCH}],
    }
    spec = {
        "restartPolicy": "Never",
        "priorityClassName": f"raykernels-{priority}",
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "fsGroup": 100,
            "fsGroupChangePolicy": "OnRootMismatch",  # else each start would open private files to the group
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": quantity(pods.shm)}},
            {"name": "scratch", **scratch},
        ],
    }
    if priority == "batch":
        return {"spec": spec}
    keep = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
    return {"metadata": {"annotations": keep}, "spec": spec}


def _with_users(file: File, template: Object, pods: Pods, place: str) -> Object:
    shared = merged(template, file.cluster.pod, "pod", file.reader, place == "head")
    return merged(shared, pods.pod, f"{place}.pod", file.reader, place == "head")


def _head(file: File) -> Object:
    cluster = file.cluster
    template = _template(cluster, cluster.head, "head")
    spec = template["spec"]
    container = template["spec"]["containers"][0]
    spec["serviceAccountName"] = f"{cluster.name}-head"
    spec["volumes"].append({"name": "state", "persistentVolumeClaim": {"claimName": f"{cluster.name}-state"}})
    container["volumeMounts"].append({"name": "state", "mountPath": STATE})
    # The operator makes its Service from these, so it needs Ray's ports too.
    container["ports"] = [{"name": name, "containerPort": port} for name, port in RAY_PORTS.items()]
    container["env"] += [
        {"name": "RAYKERNELS_KUBE_CLUSTER", "value": f"{cluster.namespace}/{cluster.name}"},
        {"name": "RAYKERNELS_KUBE_POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
        {"name": "RAYKERNELS_NODE_TYPES", "value": NODE_TYPES},
    ]
    if not cluster.since(1, 4):
        container["env"].append({"name": "RAY_enable_autoscaler_v2", "value": "1"})
    template = _with_users(file, template, cluster.head, "head")
    container = template["spec"]["containers"][0]
    theirs = container.pop("command", []) + container.pop("args", [])
    container["command"] = [*theirs, "&&", STEWARD] if theirs else [STEWARD]
    return template


def _worker(file: File, name: str, group: Group) -> Object:
    template = _template(file.cluster, group, "batch" if group.batch else "kernels")
    spec = template["spec"]
    spec["automountServiceAccountToken"] = False
    if not group.batch:  # on SIGTERM, `ray start` drains its node for this long
        spec["terminationGracePeriodSeconds"] = grace = round(file.cluster.termination_grace)
        spec["containers"][0]["env"].append({"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": str(grace - 5)})
    if group.gpus:
        for amounts in spec["containers"][0]["resources"].values():
            amounts[group.gpu_resource] = str(group.gpus)
        spec["tolerations"] = [{"key": group.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}]
    if file.cluster.sandbox in _APPARMOR:
        # Bubblewrap needs a user namespace, mounts, and a /proc with nothing masked. Kubernetes allows the last only in
        # a pod that has a user namespace itself.
        spec["hostUsers"] = False
        spec["containers"][0]["securityContext"] = _CONFINED | {
            "procMount": "Unmasked",
            "seccompProfile": {"type": "Unconfined"},
            "appArmorProfile": _APPARMOR[file.cluster.sandbox],
        }
    if group.isolated:
        template["metadata"]["labels"] = {ISOLATED_LABEL: "true"}
    return _with_users(file, template, group, f"groups.{name}")
