"""Finding the service's `state_dir` on the head, and the config that is stored there.

Ray forgets everything when it restarts. So the config is kept in `state_dir`, and a `state_dir` that the config names
is noted in the head's own `RAYKERNELS_HOME`, under Ray's port.
"""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Iterable
from pathlib import Path

import filelock
import msgspec
import psutil
from msgspec import Struct
from msgspec.structs import replace

from .. import logs, paths
from ..config import Config
from ..errors import InvalidRequest
from ..wire.service import Settings
from .store import Store

log = logging.getLogger(__name__)


class _Note(Struct):
    state_dir: str
    version: int = 1


def settle(settings: Settings, port: str) -> Settings:
    """Claim a `state_dir` for a service that is being put up. Return the settings with that folder and its config."""
    noted = {} if settings.embedded else _noted(port)
    last = next(filter(None, [settings.last_state_dir, *noted.values()]), None)
    config, notes = settings.config, []
    if not settings.keeps_config:
        folder = _claim_for(config)
        if last and _absolute(last) != folder:
            notes.append(f"The last service's credentials and kernels stay in {last}, which this config does not name.")
        elif last and not (folder / "keys.json").exists():
            notes.append(f"{folder} has lost the service's keys, so every credential must be issued anew.")
    else:
        if last and not (_absolute(last) / "config.json").exists():
            raise InvalidRequest(
                f"The service last kept its state in {last}, and the head finds no config.json there. Mount or restore "
                "that folder. To go on without it, run `raykernels up --config FILE`."
            )
        folder = _claim_for(Config(state_dir=last))
        if stored := Store(str(folder)).config():
            config = replace(stored, state_dir=last)
            notes.append(f"It has the config, the credentials and the kernels that are stored in {folder}.")
        else:
            notes.append(f"No config is stored in {folder}, so it has the defaults: no quotas, profiles or sandboxes.")
    if not settings.embedded:
        _note(port, config.state_dir and str(folder), [name for name, there in noted.items() if there == last])
    return replace(settings, config=config, state_dir=str(folder), notes=[] if settings.embedded else notes)


def resume(settings: Settings, port: str) -> None:
    """Claim and note the `state_dir` of a service that is up. Its head, or its release, may be a new one."""
    with logs.ignoring("mark state_dir as in use", InvalidRequest, level=logging.WARNING):
        folder = _claim([Path(settings.state_dir or "")])
        if settings.config.state_dir and not settings.embedded:
            _note(port, str(folder), [])


def _absolute(folder: str) -> Path:
    return Path(folder).expanduser().absolute()


def _noted(port: str) -> dict[str, str]:
    """Return the noted folders by their ports: this Ray's own, and then those that no running Ray uses."""
    found = {}
    files = paths.home().glob("state_dirs/*.json")
    for file in sorted(files, key=lambda file: (file.stem != port, -file.stat().st_mtime)):
        with logs.ignoring(f"read {file}", OSError, ValueError, level=logging.WARNING):
            folder = msgspec.json.decode(file.read_bytes(), type=_Note).state_dir
            if file.stem == port or _is_free(Path(folder)):
                found[file.stem] = folder
    return found


def _note(port: str, folder: str | None, outdated: list[str]) -> None:
    notes = paths.home() / "state_dirs"
    try:
        if folder:
            paths.write_private(notes / f"{port}.json", msgspec.json.encode(_Note(folder)), durable=True)
        for name in {*outdated} - {port} if folder else {*outdated, port}:
            (notes / f"{name}.json").unlink(missing_ok=True)
    except OSError as error:
        raise InvalidRequest(f"The head cannot write to {notes}: {error.strerror}. Set RAYKERNELS_HOME.") from None


def _claim_for(config: Config) -> Path:
    numbered = (paths.home() / "state" / str(number) for number in itertools.count(1))
    return _claim([Path(config.state_dir)] if config.state_dir else numbered)


def _claim(folders: Iterable[Path]) -> Path:
    """Mark as this Ray's, and return, the first of the folders that no other running Ray on this machine uses."""
    for folder in folders:
        try:
            folder = paths.private_dir(folder)
            with filelock.FileLock(folder / "lock"):
                if _is_free(folder):
                    paths.write_private(folder / "user", _this_ray().encode())
                    return folder
        except OSError as error:
            raise InvalidRequest(f"The head cannot use {folder}: {error.strerror}. Set another state_dir.") from None
    raise InvalidRequest(f"Another Ray cluster is using the state_dir {folder}. Give each its own.")


def _this_ray() -> str:
    raylet = int(os.environ.get("RAY_RAYLET_PID") or os.getppid())
    return f"{raylet} {_started(raylet)}"


def _is_free(folder: Path) -> bool:
    user = (folder / "user").read_text() if (folder / "user").exists() else ""
    pid, _, started = user.partition(" ")
    return user == _this_ray() or not pid.isdigit() or _started(int(pid)) != started


def _started(pid: int) -> str | None:
    with logs.ignoring(f"find the process {pid}", psutil.Error, level=logging.DEBUG):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return f"{process.create_time() - psutil.boot_time():.2f}"
    return None
