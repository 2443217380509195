"""Reads kubeconfigs as kubectl does, where lightkube does otherwise."""

from __future__ import annotations

import base64
import os
from pathlib import Path
from typing import Any

import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config.kubeconfig import SingleConfig

_CERTIFICATES = ("certificate-authority", "client-certificate", "client-key")


def load(context: str | None, private: Path) -> SingleConfig:
    """Return a context's config. Its inline certificates are written to the folder `private`."""
    # lightkube would prefer a pod's own account even to an explicit KUBECONFIG.
    files = [file for file in os.environ.get("KUBECONFIG", "").split(os.pathsep) if file]
    if not files and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
        config = KubeConfig.from_env().get()
    else:
        config = _merged([Path(file).expanduser().absolute() for file in files or ["~/.kube/config"]], private).get(
            context
        )
    assert config
    return config


def _merged(files: list[Path], private: Path) -> KubeConfig:
    """The first file that has a name, or a current context, wins. A file that is missing is passed over."""
    if not (present := [file for file in files if file.is_file()]):
        raise ConfigError(f"{files[0]} is not found")
    merged: dict[str, Any] = {"current-context": None, "clusters": [], "users": [], "contexts": []}
    for file in reversed(present):  # of two entries with one name, lightkube keeps the last
        content = yaml.safe_load(file.read_bytes()) or {}
        merged["current-context"] = content.get("current-context") or merged["current-context"]
        for kind in ("cluster", "user", "context"):
            for entry in content.get(f"{kind}s") or []:
                _locate_files(entry[kind], file.parent, private)
                merged[f"{kind}s"].append(entry)
    return KubeConfig.from_dict(merged)


def _locate_files(entry: dict[str, Any], folder: Path, private: Path) -> None:
    """Make an entry's paths absolute. Inline data goes to a file, since lightkube's own cannot be read on Windows."""
    for key in (*_CERTIFICATES, "tokenFile"):
        if data := entry.pop(f"{key}-data", None):
            entry[key] = private / os.urandom(8).hex()
            entry[key].write_bytes(base64.b64decode(data))
        if entry.get(key):
            entry[key] = str(folder / entry[key])
    if os.path.dirname((login := entry.get("exec") or {}).get("command", "")):
        login["command"] = str(folder / login["command"])
