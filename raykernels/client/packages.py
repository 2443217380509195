"""The local files that a runtime_env names: read here, and sent up over the link."""

from __future__ import annotations

import asyncio
import hashlib
import os
import tempfile
import types
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec.structs import replace

from ..errors import InvalidRequest
from ..model import Request
from ..net import blobs
from ..units import format_size
from ..wire.ops import BlobSize
from .discovery import relay
from .discovery.clusters import Endpoint

MAX_PACKAGE = 500 * 2**20
_KNOWN = ("env_vars", "working_dir", "py_modules", "pip", "uv", "conda", "excludes", "config", "py_executable")
_NEVER_SENT = [".git/", ".venv/", "venv/", "__pycache__/", ".ipynb_checkpoints/"]


def normalise(given: object) -> dict[str, Any]:
    """Check a runtime_env as far as we can without Ray, and make it plain data with absolute paths."""
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"runtime_env must be a map such as {{'pip': ['pandas']}}, not {given!r}.")
    env = {key: value for key, value in given.items() if value is not None}
    if unknown := [key for key in env if key not in _KNOWN]:
        raise InvalidRequest(f"A kernel's runtime_env cannot have {unknown[0]!r}. It may have: {', '.join(_KNOWN)}.")
    if "working_dir" in env:
        env["working_dir"] = _place(env["working_dir"], "working_dir")
    if "py_modules" in env:
        if not isinstance(env["py_modules"], list | tuple):
            raise InvalidRequest("runtime_env's py_modules must be a list of folders, files or modules.")
        env["py_modules"] = [_place(module, "py_modules") for module in env["py_modules"]]
    for installer in ("pip", "uv"):
        if isinstance(file := env.get(installer), str | Path):
            from ..packages.text import logical_lines, read_text

            env[installer] = [line for _, line in logical_lines(read_text(Path(_place(file, installer))))]
    try:
        msgspec.convert(env.get("env_vars", {}), dict[str, str])
        msgspec.convert(env.get("excludes", []), list[str])
        plain: dict[str, Any] = msgspec.to_builtins(env)
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidRequest(f"runtime_env is not valid ({error}). Its env_vars and excludes must be text.") from None
    return {key: value for key, value in plain.items() if value}


def _place(value: object, what: str) -> str:
    if isinstance(value, types.ModuleType):
        value = next(iter(getattr(value, "__path__", [])), getattr(value, "__file__", None))
    if isinstance(value, str) and "://" in value:
        return value
    if not isinstance(value, str | Path) or not (path := Path(value).expanduser()).exists():
        raise InvalidRequest(f"runtime_env's {what} names {str(value)!r}, which does not exist. Check the path.")
    if what == "working_dir" and path.is_file() and path.suffix != ".zip":
        raise InvalidRequest(f"runtime_env's working_dir must be a folder or a .zip file, not {str(value)!r}.")
    return os.path.abspath(path)


def _files(folder: Path, excludes: list[str]) -> Iterator[Path]:
    import pathspec

    ignores = [file for name in (".gitignore", ".rayignore") if (file := folder / name).is_file()]
    lines = [line for file in ignores for line in file.read_text("utf-8-sig", "replace").splitlines()]
    ignored = pathspec.GitIgnoreSpec.from_lines([*_NEVER_SENT, *lines, *excludes]).match_file
    for root, folders, names in os.walk(folder):
        inside = Path(root).relative_to(folder)
        folders[:] = sorted(name for name in folders if not ignored(f"{(inside / name).as_posix()}/"))
        yield from (
            file for name in sorted(names) if not ignored(inside / name) and (file := Path(root, name)).is_file()
        )


def _pack(path: Path, excludes: list[str], as_module: bool) -> tuple[str, IO[bytes]]:
    """Ray's name for the package, and its bytes. The same content always gets the same name."""
    files, size = [], 0
    for file in _files(path, excludes) if path.is_dir() else [path]:
        files.append(file)
        if (size := size + file.stat().st_size) > MAX_PACKAGE:
            raise InvalidRequest(
                f"{path} holds more than {format_size(MAX_PACKAGE)}, the limit for a runtime_env. Leave some out "
                "with its `excludes`, or use workdir."
            )
    if path.suffix in (".whl", ".zip") and path.is_file():
        packed: IO[bytes] = path.open("rb")
    else:
        packed = tempfile.TemporaryFile()  # noqa: SIM115
        with zipfile.ZipFile(packed, "w") as archive:
            archive.writestr(zipfile.ZipInfo(".raykernels"), "")  # so that Ray never strips a lone top folder
            for file in files:
                entry = zipfile.ZipInfo(file.relative_to(path.parent if as_module else path).as_posix())
                entry.external_attr = file.stat().st_mode << 16
                archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    packed.seek(0)
    digest = hashlib.sha256()
    while data := packed.read(2**20):
        digest.update(data)
    packed.seek(0)
    return path.name if path.suffix == ".whl" else f"_ray_pkg_{digest.hexdigest()[:32]}.zip", packed


async def upload_local(request: Request, endpoint: Endpoint) -> Request:
    env = dict(request.runtime_env)
    excludes = env.pop("excludes", [])

    async def upload(place: str, as_module: bool) -> str:
        if "://" in place:
            return place
        try:
            name, packed = await asyncio.to_thread(_pack, Path(place), excludes, as_module)
        except OSError as error:
            raise InvalidRequest(f"Cannot read {error.filename} for the runtime_env: {error.strerror}.") from None
        with packed:
            connection = await relay.dial(endpoint)
            try:
                if name.endswith(".whl") or await connection.call(BlobSize(f"packages/{name}")) is None:
                    await blobs.upload(connection, f"packages/{name}", packed)
            finally:
                connection.close()
        return f"gcs://{name}"

    if "working_dir" in env:
        env["working_dir"] = await upload(env["working_dir"], as_module=False)
    if "py_modules" in env:
        env["py_modules"] = [await upload(module, as_module=True) for module in env["py_modules"]]
    return replace(request, runtime_env=env)


def usable(job: Mapping[str, Any]) -> dict[str, Any]:
    """What applies to a kernel of its caller's job environment, whose folders Ray has already uploaded."""
    return {key: value for key, value in job.items() if key in _KNOWN and value and key not in ("excludes", "config")}
