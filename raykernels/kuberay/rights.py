"""What an administrator applies once: the namespace, priority classes, a disruption budget, and who may do what."""

from __future__ import annotations

from .description import Description
from .manifests import MANAGED, Object, api_version, disruption_budget, named

_RBAC = "rbac.authorization.k8s.io"
_PRIORITIES = {
    "head": (2000, "The head of a Ray cluster that serves kernels."),
    "kernels": (1000, "Pods that run kernels. They go before batch work."),
    "batch": (-5, "Pods for batch work. They yield to all others, and still make a cluster grow."),
}


def _rule(group: str, resource: str, verbs: str, names: list[str] | None = None) -> Object:
    rule = {"apiGroups": [group], "resources": [resource], "verbs": verbs.split()}
    return rule | ({"resourceNames": names} if names else {})


def _subject(text: str, namespace: str) -> Object:
    kind, _, name = text.partition("/")
    if kind != "ServiceAccount":
        return {"apiGroup": _RBAC, "kind": kind, "name": name}
    home, _, name = name.rpartition("/")
    return {"kind": kind, "name": name, "namespace": home or namespace}


def _grant(
    cluster: Description, suffix: str, account: str, others: tuple[str, ...], rules: list[Object]
) -> list[Object]:
    subjects = [_subject(text, cluster.namespace) for text in (f"ServiceAccount/{cluster.name}{account}", *others)]
    role = {"apiGroup": _RBAC, "kind": "Role", "name": cluster.name + suffix}
    return [
        named(cluster, "ServiceAccount", account),
        named(cluster, "Role", suffix, rules=rules),
        named(cluster, "RoleBinding", suffix, roleRef=role, subjects=subjects),
    ]


def of_administrator(cluster: Description) -> list[Object]:
    def names(*suffixes: str) -> list[str]:
        return [cluster.name + suffix for suffix in suffixes]

    priorities = [
        {
            "apiVersion": api_version("PriorityClass"),
            "kind": "PriorityClass",
            "metadata": {"name": f"raykernels-{name}", "labels": MANAGED},
            "value": value,
            "preemptionPolicy": "Never" if name == "batch" else "PreemptLowerPriority",
            "description": description,
        }
        for name, (value, description) in _PRIORITIES.items()
    ]
    # The operator makes a Role of the cluster's name unless there is one, and its own covers every RayCluster.
    head = [
        _rule("ray.io", "rayclusters", "get patch", names("")),
        _rule("", "pods", "get list"),
        _rule("", "configmaps", "get", names("-settings")),
        _rule("", "secrets", "patch", names("-access")),
    ]
    # `up` creates by server-side apply, the one way of creating that RBAC can hold to a name.
    manager = [
        _rule("ray.io", "rayclusters", "get create patch delete", names("")),
        _rule("", "persistentvolumeclaims", "get create patch delete", names("-state", "-scratch")),
        _rule("", "configmaps", "get create patch delete", names("-settings")),
        _rule("", "secrets", "get create patch delete", names("-access", "-token")),
        _rule("", "services", "get create patch delete", names("-relay")),
        _rule("networking.k8s.io", "networkpolicies", "get create patch delete", names("", "-alone")),
        _rule("", "pods", "get list"),
        _rule("", "events", "list"),
    ]
    return [
        *priorities,
        disruption_budget(cluster),
        *_grant(cluster, "", "-head", (), head),
        *_grant(cluster, "-manager", "-manager", cluster.managers, manager),
    ]
