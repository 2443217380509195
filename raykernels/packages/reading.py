"""Turns the `packages` of `start` into a PackageSpec that refers to nothing on the user's machine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..errors import InvalidRequest
from ..sync.project import AUTO, Project
from ..units import format_names, format_size
from ..wire.packages import LOCK_FILE, PYPROJECT, PackageSpec
from . import indexes, lockfile
from .text import MAX_SENT, logical_lines, read_text

Choice = str | tuple[str, ...]
"""`"auto"`, a file's path, or requirements."""

_LISTS = (".txt", ".in", ".pip")
_OTHERS = (".lock", ".toml", ".yml", "environment.yaml", "setup.cfg", "setup.py", "Pipfile")
"""Other files that list packages. Not every `.yaml` is one: ruamel.yaml is a package."""
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_OPTION = re.compile(r"(?:--([\w-]+)|-(\w))[\s=]*(.*)")
_SHORT = {"r": "requirement", "c": "constraint", "e": "editable", "i": "index-url", "f": "find-links"}
_PASSED_ON = ("only-binary", "no-binary")
_NEEDLESS = ("require-hashes", "prefer-binary", "use-feature", "no-cache-dir")
"""uv checks every hash that is given, and prefers wheels."""
_PLACE = re.compile(r"(?:(?P<name>[\w.-]+)\s*(?P<before>\[.*?\])?\s*@\s*)?(?P<place>.+?)(?P<after>\[[\w\s,.-]*\])?")


def check(given: object) -> Choice | None:
    """Check the type of a `packages` argument. A lone requirement becomes a list of one."""
    if isinstance(given, os.PathLike):
        return os.path.abspath(os.path.expanduser(given))
    if isinstance(given, str):
        names_file = given.endswith(_LISTS + _OTHERS) or (os.path.isfile(given) and not given.endswith(_ARCHIVES))
        return given if given == AUTO or (names_file and not given.startswith("-")) else check([given])
    lines = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping | bytes) else [None]
    if not all(isinstance(line, str | os.PathLike) for line in lines):
        raise InvalidRequest(
            f"packages must be a list such as ['polars>=1'], a file's path or 'auto', not a {type(given).__name__}."
        )
    return tuple(line for line in map(str, lines) if line.strip()) or None


def project_file(project: Project) -> Path | None:
    """Return the file that "auto" stands for. A pyproject.toml counts only if it lists dependencies."""
    for folder in dict.fromkeys([project.root, project.workdir]):
        for file in filter(os.path.isfile, (folder / name for name in (LOCK_FILE, PYPROJECT, "requirements.txt"))):
            if file.name != PYPROJECT or indexes.read_toml(file).get("project", {}).get("dependencies"):
                return file
    return None


def locate(name: str, project: Project) -> Path:
    """Find a file that the user named: from the working directory, the project's root, or the current folder."""
    path = Path(name).expanduser()
    if found := next(filter(os.path.isfile, [project.workdir / path, project.root / path, path]), None):
        return Path(os.path.abspath(found))
    raise InvalidRequest(f"packages names the file {name!r}, which is not in {project.workdir}. Check the path.")


class Reading(NamedTuple):
    spec: PackageSpec
    notes: list[str]
    """What the user must be told is left out."""


def read(choice: Choice, project: Project, environ: Mapping[str, str], *, mirrored: bool = True) -> Reading | None:
    """Read what `choice` names. Return None if it is "auto" and the project lists no packages.

    `mirrored` says whether the kernel has the project's files.
    """
    reader = _Reader(project, environ)
    if isinstance(choice, tuple):
        named = [line for line in choice if not line.startswith("-")] or list(choice)
        label = indexes.redact(format_names(named, 3))
        for line in choice:
            names_list = line.endswith(_LISTS) and not line.startswith("-")
            reader.add_lines(f"-r {line}" if names_list else line, project.workdir, "packages")
        return reader.finish(label, project.root, mirrored)
    if (file := project_file(project) if choice == AUTO else locate(choice, project)) is None:
        return None
    if file.name == LOCK_FILE:
        reader.add_lock(file)
    elif file.name == PYPROJECT:
        reader.add_pyproject(file)
    elif file.name.endswith(_OTHERS) and not file.name.startswith("requirements"):
        raise InvalidRequest(
            f"packages cannot read {file.name}. Name a uv.lock, a pyproject.toml or a requirements file, or export one."
        )
    else:
        reader.add_file(file)
    return reader.finish(file.name, file.parent if file.name in (LOCK_FILE, PYPROJECT) else project.root, mirrored)


class _Reader:
    def __init__(self, project: Project, environ: Mapping[str, str]) -> None:
        self._project = project
        self._environ = environ
        self._requirements: list[str] = []
        self._constraints: list[str] = []
        self._options: list[str] = []
        self._files: dict[str, bytes] = {}
        self._settings: list[indexes.Settings] = []
        self._folders: list[Path] = []
        self._seen: set[tuple[Path, bool]] = set()
        self._notes: list[str] = []

    def add_file(self, file: Path, *, constraints: bool = False) -> None:
        if (file.resolve(), constraints) not in self._seen:
            self._seen.add((file.resolve(), constraints))
            self.add_lines(read_text(file), file.parent, f"{file}, line {{}}", constraints=constraints)

    def add_lines(self, text: str, folder: Path, where: str, *, constraints: bool = False) -> None:
        for number, line in logical_lines(text):
            try:
                self._add_line(re.sub(r"\$\{(\w+)\}", self._variable, line), folder, constraints)
            except InvalidRequest as error:
                raise InvalidRequest(f"{where.replace('{}', str(number))}: {indexes.redact(str(error))}") from None

    def _variable(self, reference: re.Match[str]) -> str:
        if reference[1] not in self._environ:
            raise InvalidRequest(f"the variable {reference[1]} is not set. Set it where the kernel is launched.")
        return self._environ[reference[1]]

    def _add_line(self, line: str, folder: Path, constraints: bool) -> None:
        if not (found := _OPTION.fullmatch(line)):
            return self._add_requirement(line, folder, constraints)
        option = found[1] or _SHORT.get(found[2], found[2])
        value, *rest = re.split(r"(?:^|\s+)(?=--?[a-z])", found[3], maxsplit=1)
        value = value.strip("'\"")
        if option in ("requirement", "constraint") and "://" not in value:
            self.add_file(folder / os.path.expanduser(value), constraints=constraints or option == "constraint")
        elif option == "editable":
            self._add_requirement(value, folder, constraints)
        elif indexes.is_setting(option):
            self._settings.append(indexes.from_options({option: value or "true"}, folder, of_pip=True))
        elif option in (*_PASSED_ON, "requirement", "constraint"):
            self._requirements.append(f"--{option} {value}")
        elif option not in _NEEDLESS:
            raise InvalidRequest(f"uv has no use for the option {line.split()[0]}. Remove it.")
        for more in rest:
            self._add_line(more, folder, constraints)

    def _add_requirement(self, line: str, folder: Path, constraints: bool) -> None:
        text, *marker_and_hashes = re.split(r"(?=;|\s--)", line, maxsplit=1)
        parts = _PLACE.fullmatch(text.strip())
        place = parts["place"] if parts else ""
        extras = (parts["before"] or parts["after"] or "") if parts else ""
        path = indexes.local_path(place) or folder / os.path.expanduser(place)
        is_path = place.startswith(("file:", ".", "~")) or re.search(r"[/\\]", place) or place.endswith(_ARCHIVES)
        if not is_path or ("://" in place and not place.startswith("file:")):
            if "://" not in line:
                _check_requirement(re.split(r"\s--", line)[0])
        elif path.is_dir():
            return self._add_folder(path.resolve(), re.findall(r"[\w.-]+", extras))
        elif path.is_file():
            self._send(f"wheels/{path.name}", path)
            line = " ".join([f"./wheels/{path.name}{extras}", *marker_and_hashes])
        elif not (place.startswith("file:") or os.path.isabs(place)):  # an absolute path may be the node's
            raise InvalidRequest(f"there is no file or folder {path}. Check the path.")
        (self._constraints if constraints else self._requirements).append(line)

    def _add_folder(self, folder: Path, extras: list[str]) -> None:
        """Take a local project's dependencies. Its own code is imported from the mirror, as if it were editable."""
        if folder in self._folders:
            return
        self._folders.append(folder)
        table = indexes.read_toml(folder / PYPROJECT) if (folder / PYPROJECT).is_file() else {}
        if not _lists_dependencies(table):
            self._notes.append(
                f"The dependencies of {folder} are not installed, since no [project] table lists them. Add them to "
                "packages."
            )
            return
        optional = table["project"].get("optional-dependencies", {})
        lines = [
            *table["project"].get("dependencies", []),
            *(line for name in extras for line in optional.get(name, [])),
        ]
        local = self._add_sources(table, folder)
        self._requirements += [line for line in lines if canonicalize_name(_check_requirement(line).name) not in local]

    def _add_sources(self, table: dict[str, Any], folder: Path) -> dict[str, str]:
        """Add the dependencies that a pyproject.toml takes from local paths, and return each one's path."""
        sources = table.get("tool", {}).get("uv", {}).get("sources", {})
        paths = {name: os.path.join(folder, source["path"]) for name, source in sources.items() if "path" in source}
        for path in paths.values():
            self._add_requirement(path, folder, False)
        return {canonicalize_name(name): path for name, path in paths.items()}

    def add_pyproject(self, file: Path) -> None:
        table = indexes.read_toml(file)
        if not _lists_dependencies(table):
            raise InvalidRequest(
                f"{file} does not list its dependencies in a [project] table. Name a requirements file instead."
            )
        self._files[PYPROJECT] = read_text(file).encode()
        self._folders.append(file.parent.resolve())
        local = self._add_sources(table, file.parent)
        self._options += [f"--no-sources-package={name}" for name in local]
        if folders := [name for name, path in local.items() if os.path.isdir(path)]:
            self._files["excludes.txt"] = "\n".join(folders).encode()
            self._options.append("--excludes=excludes.txt")
        if "dev" in table.get("dependency-groups", {}):  # as `uv sync` does
            self._options.append("--group=dev")

    def add_lock(self, file: Path) -> None:
        text = read_text(file)
        self._files[LOCK_FILE] = text.encode()
        self._files[PYPROJECT] = read_text(file.with_name(PYPROJECT)).encode()
        table = indexes.read_toml(file.with_name(PYPROJECT))
        wanted = table.get("project", {}).get("dependencies", [])
        overrides = table.get("tool", {}).get("uv", {}).get("override-dependencies", [])
        if stale := lockfile.unmet(text, tuple(map(str, wanted)), tuple(map(str, overrides))):
            self._notes.append(
                f"{LOCK_FILE} does not have {format_names(stale, 5)}, which {PYPROJECT} asks for, so neither does "
                "the kernel. Run `uv lock`, and restart it."
            )
        for package in lockfile.packages(text):
            if package.kind in lockfile.FOLDERS:
                self._folders.append((file.parent / package.place).resolve())
            for path in package.local_files:
                if not os.path.isabs(path):
                    self._send(path, file.parent / path)

    def _send(self, name: str, file: Path) -> None:
        try:
            if not self._fits([file]):
                raise InvalidRequest(
                    f"{file} would bring the files of packages past {format_size(MAX_SENT)}, their limit. Put it on an "
                    "index or at a URL, or install it from the kernel's folder with %pip."
                )
            self._files[name] = file.read_bytes()
        except OSError as error:
            raise InvalidRequest(f"Cannot read {file}: {error.strerror}.") from None

    def _fits(self, files: list[Path]) -> bool:
        return sum(map(len, self._files.values())) + sum(file.stat().st_size for file in files) <= MAX_SENT

    def _send_links(self, settings: indexes.Settings) -> indexes.Settings:
        """Send the folders of wheels that are small enough. The node must itself have the others."""
        links = []
        for link in indexes.items(settings, indexes.LINKS):
            folder = indexes.local_path(link)
            files = sorted(file for file in folder.glob("*") if file.name.endswith(_ARCHIVES)) if folder else []
            if files and self._fits(files):
                for file in files:
                    self._send(f"links/{file.name}", file)
                link = "./links"
            links.append(link)
        return indexes.with_items(settings, indexes.LINKS, links)

    def _source_folders(self, mirrored: bool) -> list[str]:
        sources = []
        for folder in dict.fromkeys(self._folders):
            if mirrored and folder.is_relative_to(self._project.root):
                has_src_layout = (folder / "src").is_dir() and not (folder / "src/__init__.py").exists()
                source = folder / "src" if has_src_layout else folder
                sources.append(Path(os.path.relpath(source, self._project.workdir)).as_posix())
            elif folder != self._project.root or any(folder.glob("src/*/__init__.py")):
                self._notes.append(
                    f"The code in {folder} cannot be imported, since the kernel does not have that folder. Name a "
                    "project that holds it, with project= or --project."
                )
        return sources

    def finish(self, label: str, folder: Path, mirrored: bool) -> Reading:
        settings = indexes.merge(indexes.configured(self._environ, folder), *self._settings)
        if LOCK_FILE not in self._files:  # a lock file says itself where each package is
            settings = self._send_links(settings)
        texts = [self._files.get(name, b"").decode() for name in (LOCK_FILE, PYPROJECT)]
        settings |= indexes.netrc_for(" ".join([*texts, *self._requirements, *settings.values()]), self._environ)
        if not self._fits([]) or sum(map(len, [*self._requirements, *self._constraints])) > MAX_SENT:
            raise InvalidRequest(f"packages holds more than {format_size(MAX_SENT)}, its limit. List fewer.")
        spec = PackageSpec(
            label,
            requirements=tuple(self._requirements),
            constraints=tuple(self._constraints),
            files=self._files,
            options=tuple(self._options),
            index=settings,
            sources=tuple(self._source_folders(mirrored)),
        )
        return Reading(spec, self._notes)


def _lists_dependencies(pyproject: dict[str, Any]) -> bool:
    return "project" in pyproject and "dependencies" not in pyproject["project"].get("dynamic", [])


def _check_requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise InvalidRequest(f"{text[:100]!r} is not a requirement. Write it like polars or polars>=1.0.") from None
