"""Runs uv to install into a prefix what the layers below it lack."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from .. import __version__
from ..errors import InvalidRequest
from ..wire.packages import LOCK_FILE, PYPROJECT, PackageSpec
from . import indexes, installed, lockfile
from .installed import SITE, Distribution
from .text import named_requirements

_PROGRESS = ("Resolved", "Download", "Building", "Built", "Updating", "Installed")
_NOT_FOR_US = ("VIRTUAL_ENV", "UV_LOCKED", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_REQUIRE_HASHES", "UV_EXACT")
_RAY = re.compile(r"ray(?![\w.-])", re.I)
_RAYKERNELS = re.compile(r"raykernels(?![\w.-])", re.I)
MAX_QUOTED = 3000


class Installer:
    """`environ` has the node's variables with the user's over them. `say` gets each line of progress."""

    def __init__(self, spec: PackageSpec, environ: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._spec = spec
        self._say = say
        self.warning = ""
        """How what `build` installed differs from what was asked for."""
        self._environ = {name: value for name, value in environ.items() if name not in _NOT_FOR_US}
        self._settings = indexes.merge(indexes.configured(environ), spec.index)
        self._unseen: list[str] = []
        for key in (indexes.EXTRA, indexes.LINKS):  # uv fails on a folder that only the user's machine has
            places = indexes.items(self._settings, key)
            self._unseen += [place for place in places if (path := indexes.local_path(place)) and not path.exists()]
            self._settings = indexes.with_items(self._settings, key, [p for p in places if p not in self._unseen])

    def build(self, prefix: Path, pins: Mapping[str, str], wheels: Sequence[Path] = ()) -> None:
        """Install the spec. A package named in `pins` gets that version, and `wheels` are used as they are."""
        of_node = installed.distributions(installed.node_sites())
        with self._workspace() as folder:
            if LOCK_FILE in self._spec.files:
                self._sync(prefix, folder, of_node, wheels)
            else:
                (prefix / SITE).mkdir(parents=True)
                (prefix / "lib64").symlink_to("lib")
                self._install_wheels(prefix, folder, wheels)
                with _seeming_installed(prefix / SITE, of_node, prefix / "stubs"):
                    self._resolve(prefix, folder, of_node, pins)

    def install_exactly(self, prefix: Path, versions: Mapping[str, str], wheels: Sequence[Path]) -> None:
        """Install these versions and no dependency: from `wheels` where one fits this node, else from the index."""
        with self._workspace() as folder:
            done = self._install_wheels(prefix, folder, wheels)
            if rest := [f"{name}=={version}" for name, version in versions.items() if name not in done]:
                self._install(prefix, folder, ["--no-deps", *self._index_options(), *rest])

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[Path]:
        """Make a private folder with the spec's files, deep enough for those whose paths start with `..`."""
        with tempfile.TemporaryDirectory(prefix="raykernels-packages-") as temporary:
            depth = max((name.count("../") for name in self._spec.files), default=0)
            folder = Path(temporary, *["project"] * depth)
            folder.mkdir(parents=True, exist_ok=True)
            for name, data in self._spec.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            yield folder

    def _sync(self, prefix: Path, folder: Path, of_node: Mapping[str, Distribution], wheels: Sequence[Path]) -> None:
        locked = lockfile.packages(self._spec.files[LOCK_FILE].decode())
        versions = {name: distribution.version for name, distribution in of_node.items()}
        differing = {each.name for each in locked if each.kind != "registry" or versions.get(each.name) != each.version}
        skipped = {each.name for each in locked if each.name not in differing or each.kind in lockfile.FOLDERS}
        skipped |= {"ray", "raykernels", *_fitting(wheels)}
        if "ray" in differing and "ray" in versions:
            self._keep("Ray", versions["ray"])
        if any(each.name == "raykernels" and each.version not in ("", __version__) for each in locked):
            self._keep("raykernels", __version__)
        arguments = ["sync", "--frozen", *(f"--no-install-package={name}" for name in sorted(skipped))]
        self._run(arguments, folder, UV_PROJECT_ENVIRONMENT=str(prefix))
        for name in ("_virtualenv.pth", "_virtualenv.py"):  # the prefix is a layer, and no environment of its own
            (prefix / SITE / name).unlink(missing_ok=True)
        self._install_wheels(prefix, folder, wheels)

    def _resolve(
        self, prefix: Path, folder: Path, of_node: Mapping[str, Distribution], pins: Mapping[str, str]
    ) -> None:
        requirements = list(self._spec.requirements)
        # A local version, such as +cpu, belongs to one kind of node.
        constraints = [*self._spec.constraints, *(f"{name}=={pin.partition('+')[0]}" for name, pin in pins.items())]
        overrides = []
        if ray := of_node.get("ray"):
            # As a requirement, Ray also keeps its own dependencies at versions that it works with.
            requirements.append(f"ray=={ray.version}")
            asked = self._asked_for(_RAY, folder)
            if not all(requirement.specifier.contains(ray.version, prereleases=True) for requirement in asked):
                self._keep("Ray", ray.version)
                extras = sorted({extra for requirement in asked for extra in requirement.extras})
                overrides.append(f"ray[{','.join(extras)}]=={ray.version}")
                constraints = [line for line in constraints if not _RAY.match(line)]
        arguments = [*self._spec.options, *self._index_options()]
        # The kernel's process is raykernels' own code, and must be of the same release as its supervisor.
        asked = self._asked_for(_RAYKERNELS, folder)
        if any(each.url or not each.specifier.contains(__version__, prereleases=True) for each in asked):
            self._keep("raykernels", __version__)
            (folder / "kept.txt").write_text("raykernels", "utf-8")
            arguments.append("--excludes=kept.txt")
        for option, lines in (("requirements", requirements), ("constraints", constraints), ("overrides", overrides)):
            if lines:
                (folder / f"{option}.txt").write_text("\n".join(lines), "utf-8")
                arguments.append(f"--{option}={option}.txt")
        if PYPROJECT in self._spec.files:
            arguments.append(f"--requirements={PYPROJECT}")
        self._install(prefix, folder, arguments)

    def _asked_for(self, name: re.Pattern[str], folder: Path) -> list[Requirement]:
        lines = [*self._spec.requirements, *self._spec.constraints]
        if PYPROJECT in self._spec.files:
            table = indexes.read_toml(folder / PYPROJECT)
            lines += table["project"].get("dependencies", [])
            lines += [line for line in table.get("dependency-groups", {}).get("dev", []) if isinstance(line, str)]
        return list(named_requirements(line for line in lines if name.match(line)))

    def _keep(self, name: str, version: str) -> None:
        kept = f"{name} stays at {version}, which the cluster runs, though packages asks for another version."
        self.warning = f"{self.warning} {kept}".strip()

    def _index_options(self) -> list[str]:
        return ["--no-index"] if indexes.NO_INDEX in self._settings else []

    def _install_wheels(self, prefix: Path, folder: Path, wheels: Sequence[Path]) -> set[str]:
        """Return the names of those that fit this node."""
        if fitting := _fitting(wheels):
            links = sorted({f"--find-links={wheel.parent}" for wheel in wheels})
            pins = [f"{name}=={version}" for name, version in fitting.items()]
            self._install(prefix, folder, ["--no-deps", "--no-index", "--no-config", *links, *pins], with_index=False)
        return set(fitting)

    def _install(self, prefix: Path, folder: Path, arguments: list[str], *, with_index: bool = True) -> None:
        if (prefix / "pyvenv.cfg").exists():
            self._run(["pip", "install", *arguments], folder, prefix / "bin/python", with_index)
        else:
            self._run(["pip", "install", f"--prefix={prefix}", *arguments], folder, with_index=with_index)

    def _run(
        self, arguments: list[str], folder: Path, python: Path | None = None, with_index: bool = True, **variables: str
    ) -> None:
        import uv  # not in a template, where it would hide a user's own uv.py

        settings = dict(self._settings) if with_index else {}
        if indexes.NETRC in settings:
            (folder / "netrc").write_text(settings[indexes.NETRC], "utf-8")
            settings[indexes.NETRC] = str(folder / "netrc")
        places = (indexes.DEFAULT, indexes.EXTRA, indexes.LINKS)
        environ = {name: value for name, value in self._environ.items() if name not in places}
        command = [uv.find_uv_bin(), *arguments, f"--python={python or sys.executable}"]
        command += ["--no-python-downloads", "--color=never"]
        lines = []
        with subprocess.Popen(
            command,
            cwd=folder,
            env={**environ, **settings, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            for line in map(indexes.redact, process.stdout or ()):
                if line.strip().startswith(_PROGRESS):
                    self._say(line.strip())
                elif not line.startswith(("Using ", "Creating ")):
                    lines.append(line)
        if process.returncode:
            raise InvalidRequest(self._failure("".join(lines).strip() or f"It exited with code {process.returncode}."))

    def _failure(self, output: str) -> str:
        if len(output) > MAX_QUOTED:  # a failed build's cause is at its start, and its compiler's error at its end
            output = f"{output[: MAX_QUOTED // 3]}\n...\n{output[-2 * MAX_QUOTED // 3 :]}"
        unseen = f"\nThe node cannot see {', '.join(self._unseen)}, so uv did not look there." if self._unseen else ""
        return (
            f"Could not install {self._spec.label}. uv says:\n{output}{unseen}\n"
            "Change the packages or the index settings, and start the kernel again."
        )


def _fitting(wheels: Sequence[Path]) -> dict[str, str]:
    """Return the name and version of each wheel that this node can use."""
    supported = set(sys_tags()) if wheels else set()
    parsed = [parse_wheel_filename(wheel.name) for wheel in wheels]
    return {name: str(version) for name, version, _, tags in parsed if tags & supported}


@contextlib.contextmanager
def _seeming_installed(site: Path, of_node: Mapping[str, Distribution], aside: Path) -> Iterator[None]:
    """Let uv see the node's distributions in `site`, so that it keeps those that will do and needs no index for them.

    Each is only metadata, whose record lists nothing of the node's. So when uv replaces one, the node loses nothing.
    They are then moved `aside`, to expire with the environment: deleting them can take longer than uv did.
    """
    stubs = []
    for name in of_node.keys() - installed.distributions([site]).keys():
        info = of_node[name].info
        if (stub := os.path.basename(info)).endswith(".dist-info"):
            stubs.append(stub)
            os.mkdir(f"{site}/{stub}")
            os.symlink(f"{info}/METADATA", f"{site}/{stub}/METADATA")
            with open(f"{site}/{stub}/RECORD", "wb") as record:
                record.write(f"{stub}/METADATA,,\n{stub}/RECORD,,\n".encode())
    yield
    aside.mkdir()
    for stub in stubs:
        if os.path.isdir(f"{site}/{stub}") and not os.path.exists(f"{site}/{stub}/WHEEL"):
            os.rename(f"{site}/{stub}", f"{aside}/{stub}")
