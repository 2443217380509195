"""Writing kernelspecs."""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..client import arguments, packages
from ..client.discovery.clusters import Endpoint
from ..errors import InvalidRequest
from ..sync.project import AUTO
from ..units import format_resources
from . import options

QUOTED = "RAYKERNELS_QUOTED"
"""The variable that lists those in a kernelspec's `env` whose values are percent-encoded."""


def _quote_variables(variables: dict[str, str]) -> dict[str, str]:
    """Encode each `$`. Jupyter and VS Code both substitute variables in `env`, and no escape works in both."""
    quoted = {name: text.replace("%", "%25").replace("$", "%24") for name, text in variables.items() if "$" in text}
    return {**variables, **quoted, QUOTED: " ".join(quoted)} if quoted else variables


def unquote_variables(variables: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as their user gave them. `environ` is what the kernel was launched with."""
    quoted = environ.get(QUOTED, "").split()
    return {name: unquote(text) if name in quoted else text for name, text in variables.items() if name != QUOTED}


def build(
    name: str, values: Mapping[str, Any], *, display_name: str | None = None, provisioner: bool = True
) -> dict[str, Any]:
    """Check the start options `values`, and return a kernelspec that has them in its `argv`."""
    values = dict(values)
    if values.get("runtime_env"):
        runtime_env = packages.normalise(options.read_runtime_env(values["runtime_env"]))
        values["runtime_env"] = json.dumps(runtime_env)
    values["packages"] = [_for_any_folder(text) for text in values.get("packages", ())] or None
    if values.get("workdir"):
        values["workdir"] = str(Path(values["workdir"]).expanduser().absolute())
    project = values.get("project") or AUTO
    values["project"] = project if project == AUTO else str(Path(project).expanduser().absolute())
    # A value goes into the kernelspec's own `env`, since anyone on a machine can read its command lines.
    fixed = dict(text.split("=", 1) for text in values.get("env", ()) if "=" in text)
    values["env"] = [text.partition("=")[0] for text in values.get("env", ())]
    request = arguments.plan(Endpoint(""), options.to_arguments(values, dict.fromkeys(values["env"], ""))).request
    assert request
    language = language_of(request.kernel_name)
    asked = request.profile or format_resources(request.resources or {"CPU": 1})
    metadata = {"raykernels": {"version": 1}, "debugger": not request.kernel_name, "supported_encryption": ["curve"]}
    return {
        "argv": [sys.executable, "-m", "raykernels", "launch", *options.to_argv(values), "-f", "{connection_file}"],
        "display_name": display_name or (f"{name} (Ray)" if asked == name else f"{name} (Ray: {asked})"),
        "language": language,
        "interrupt_mode": "message",
        "env": _quote_variables(fixed),
        "metadata": metadata | ({"kernel_provisioner": {"provisioner_name": "raykernels"}} if provisioner else {}),
    }


def _for_any_folder(packages: str) -> str:
    """Return a value of --packages as it can stand in argv. A file that is not here is looked for at each launch."""
    from ..packages.indexes import redact

    if redact(packages) != packages:
        raise InvalidRequest("Anyone can read a kernel's command line. Write the credential in --packages as ${NAME}.")
    path = Path(packages).expanduser()
    is_here = os.path.isfile(path) or (packages.startswith((".", "~")) and os.path.isdir(path))
    return str(path.absolute()) if is_here and packages != "auto" else packages


def language_of(kernel_name: str | None) -> str:
    from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

    try:
        return str(KernelSpecManager().get_kernel_spec(kernel_name).language) if kernel_name else "python"
    except NoSuchKernel:  # it need be installed only on the nodes
        return {"ir": "R"}.get(kernel_name or "", kernel_name or "")


def write(folder: Path, spec: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / "kernel.json").write_text(json.dumps(spec, indent=2) + "\n")
    if spec["language"] == "python":
        for logo in (files("ipykernel") / "resources").iterdir():
            (folder / logo.name).write_bytes(logo.read_bytes())
    (folder / "logo-svg.svg").write_bytes((files(__package__) / "logo.svg").read_bytes())
    if spec["env"] or any("env_vars" in argument for argument in spec["argv"]):
        file.chmod(0o600)


def install(name: str, spec: Mapping[str, Any], *, prefix: str | None = None) -> Path:
    """Install a kernelspec for this user, or under `prefix`, and return its folder."""
    from jupyter_client.kernelspec import KernelSpecManager

    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", name, re.A):
        raise InvalidRequest(f"A kernelspec cannot be called {name!r}. Use ASCII letters, digits and . _ -")
    with tempfile.TemporaryDirectory() as draft:
        write(folder := Path(draft, name), spec)
        try:
            return Path(KernelSpecManager().install_kernel_spec(str(folder), name, user=not prefix, prefix=prefix))
        except OSError as error:
            raise InvalidRequest(f"Cannot write {error.filename}: {error.strerror}. Try --user.") from None
