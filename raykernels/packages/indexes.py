"""Where packages come from: the index settings of pip and uv, gathered into one map.

The map's keys are uv's environment variables, which keep credentials off command lines, and two of our own: NO_INDEX,
and NETRC with the text of a netrc file. Both the user's machine and the node have such settings, and the user's win.
"""

from __future__ import annotations

import configparser
import functools
import netrc
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import msgspec
import platformdirs
from msgspec.structs import replace

from ..errors import InvalidRequest
from ..wire.packages import LOCK_FILE, PYPROJECT, PackageSpec
from .text import read_text

Settings = dict[str, str]

DEFAULT, EXTRA, LINKS, STRATEGY = "UV_DEFAULT_INDEX", "UV_INDEX", "UV_FIND_LINKS", "UV_INDEX_STRATEGY"
NO_INDEX, NETRC = "NO_INDEX", "NETRC"
_SEPARATORS = {EXTRA: " ", LINKS: ",", "UV_INSECURE_HOST": " "}
"""The settings that are lists, and so add up."""
_KEYS = {
    "index-url": DEFAULT,
    "default-index": DEFAULT,
    "extra-index-url": EXTRA,
    "index": EXTRA,
    "find-links": LINKS,
    "no-index": NO_INDEX,
    "trusted-host": "UV_INSECURE_HOST",
    "insecure-host": "UV_INSECURE_HOST",
    "allow-insecure-host": "UV_INSECURE_HOST",
    "index-strategy": STRATEGY,
    "pre": "UV_PRERELEASE",
    "prerelease": "UV_PRERELEASE",
    "exclude-newer": "UV_EXCLUDE_NEWER",
}
_LOGIN = re.compile(r"UV_INDEX_\w+_(USERNAME|PASSWORD)")
_SECRET_IN_URL = re.compile(r"(?<=://)(?!git@)[^/\s]*@|(?<=\S)\?[^\s#,'\"]*=[^\s#,'\"]*")


def is_setting(option: str) -> bool:
    return option in _KEYS


def from_options(options: Mapping[str, Any], folder: Path, *, of_pip: bool = False) -> Settings:
    """Convert options, named as on the command line, to settings. Relative paths start from `folder`."""
    layers = []
    for option, given in options.items():
        if (key := _KEYS.get(option)) is None:
            continue
        values = [str(value) for value in (given if isinstance(given, list) else [given]) if value]
        if option in ("no-index", "pre"):
            is_on = "".join(values).lower() in ("1", "true", "yes", "on")
            values = ["allow" if option == "pre" else "1"] if is_on else []
        if key in (DEFAULT, EXTRA, LINKS):
            values = [_as_url(value, folder) for value in values]
        if values:
            layers.append({key: _SEPARATORS.get(key, " ").join(values)})
        if values and of_pip and key == EXTRA:  # pip takes the best version of all indexes, and uv the first index's
            layers.insert(0, {STRATEGY: "unsafe-best-match"})
    return merge(*layers)


def _as_url(place: str, folder: Path) -> str:
    return place if "://" in place else (folder / os.path.expanduser(place)).resolve().as_uri()


def local_path(url: str) -> Path | None:
    """Return the path that a `file:` URL names. An index's URL may have `name=` before it."""
    found = re.fullmatch(r"(?:[\w.-]+=)?(file:.*)", url)
    return Path(url2pathname(urlsplit(found[1]).path)) if found else None


def items(settings: Settings, key: str) -> list[str]:
    return [item for item in settings.get(key, "").split(_SEPARATORS[key]) if item]


def with_items(settings: Settings, key: str, values: list[str]) -> Settings:
    changed = {**settings, key: _SEPARATORS[key].join(dict.fromkeys(values))}
    return {name: value for name, value in changed.items() if value}


def merge(*layers: Settings) -> Settings:
    """Combine settings. A later layer's value wins, and the items of its lists come first."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            if key in _SEPARATORS:
                merged = with_items(merged, key, [*items(layer, key), *items(merged, key)])
            else:
                merged[key] = value
    return merged


def configured(environ: Mapping[str, str], project: Path | None = None) -> Settings:
    """Return this machine's settings: pip's files, pip's variables, uv's files and uv's variables, weakest first."""
    here = project or Path("/")
    of_pip = {**_pip_files(environ), **_options_in(environ, "PIP_")}
    pip = from_options({option: value.split() for option, value in of_pip.items()}, here, of_pip=True)
    of_uv = _options_in(environ, "UV_")
    lists = {option: value.split("," if option == "find-links" else None) for option, value in of_uv.items()}
    logins = {name: value for name, value in environ.items() if _LOGIN.fullmatch(name)}
    return merge(pip, *_uv_files(environ, project), from_options(lists, here), logins)


def _options_in(environ: Mapping[str, str], prefix: str) -> dict[str, str]:
    names = [name for name in environ if name.startswith(prefix)]
    return {name.removeprefix(prefix).lower().replace("_", "-"): environ[name] for name in names}


def _pip_files(environ: Mapping[str, str]) -> dict[str, str]:
    if (named := environ.get("PIP_CONFIG_FILE")) == os.devnull:
        return {}
    name, legacy = ("pip.ini", "~/pip") if sys.platform == "win32" else ("pip.conf", "~/.pip")
    folders = [platformdirs.site_config_dir("pip", False), "/etc"]
    if not (named and os.path.exists(named)):
        folders += [legacy, "~/.config/pip", platformdirs.user_config_dir("pip", False, roaming=True)]
    files = [Path(os.path.expanduser(folder), name) for folder in (*folders, sys.prefix)]
    parser = configparser.RawConfigParser(strict=False)
    for file in filter(os.path.isfile, [*files, *([Path(named)] if named else [])]):
        try:
            parser.read_string(read_text(file))
        except configparser.Error:  # its message would quote a line, which may hold a password
            raise InvalidRequest(f"{file} is not a valid pip configuration. Check it with `pip config list`.") from None
    sections = [parser[section] for section in ("global", "install") if section in parser]
    return {option.replace("_", "-"): value for section in sections for option, value in section.items()}


def _uv_files(environ: Mapping[str, str], project: Path | None) -> Iterator[Settings]:
    if environ.get("UV_NO_CONFIG"):
        return
    of_user = environ.get("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME") or "~/.config"
    files = [Path("/etc/uv/uv.toml"), Path(os.path.expanduser(of_user), "uv/uv.toml")]
    files += [project / PYPROJECT, project / "uv.toml"] if project else []
    for file in filter(os.path.isfile, [Path(named)] if (named := environ.get("UV_CONFIG_FILE")) else files):
        table = read_toml(file)
        table = table.get("tool", {}).get("uv", {}) if file.name == PYPROJECT else table
        yield from_options({**table, **table.get("pip", {}), "index": []}, file.parent)
        for index in reversed(table.get("index", [])):
            # An explicit index serves only the packages that a pyproject.toml assigns to it, and uv reads that itself.
            if index.get("explicit") or "url" not in index:
                continue
            url = _as_url(index["url"], file.parent)
            if index.get("format") == "flat":
                yield {LINKS: url}
            else:
                yield {DEFAULT if index.get("default") else EXTRA: f"{index['name']}={url}" if "name" in index else url}


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return _parse_toml(read_text(file))
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"{file} is not valid TOML: {error}.") from None


@functools.lru_cache(maxsize=16)
def _parse_toml(text: str) -> dict[str, Any]:
    """A start reads its pyproject.toml several times, and so does the next. Callers must not change the table."""
    return msgspec.toml.decode(text, type=dict[str, Any])


def netrc_for(text: str, environ: Mapping[str, str]) -> Settings:
    """Return the user's netrc entries for the hosts that `text` has URLs of, and no others."""
    file = environ.get("NETRC") or os.path.expanduser("~/.netrc")
    if not os.path.isfile(file):
        return {}
    try:
        hosts = netrc.netrc(file).hosts
    except (netrc.NetrcParseError, OSError, UnicodeDecodeError):
        raise InvalidRequest(f"{file} cannot be read as a netrc file. Mend it, or set NETRC to another.") from None
    used = {host: entry for host, entry in hosts.items() if re.search(rf"[/@]{re.escape(host)}(?![\w.-])", text)}
    lines = [f"machine {host} login {login} password {password}\n" for host, (login, _, password) in used.items()]
    return {NETRC: "".join(lines)} if lines else {}


def redact(text: str) -> str:
    """Remove the user name, password and query from each URL in `text`."""
    return _SECRET_IN_URL.sub("", text) if "://" in text else text


def _redact_lock(lock: bytes) -> bytes:
    """uv keeps the credentials of a direct URL in its lock file. The query of a git source is no secret."""
    if b"@" in lock:
        lock = re.sub(rb'://(?!git@)[^/\s"]*@', b"://", lock)
    return re.sub(rb'(url = "[^"?]*)\?[^"]*', rb"\1", lock) if b"?" in lock else lock


def without_secrets(spec: PackageSpec) -> PackageSpec:
    index = {key: redact(value) for key, value in spec.index.items() if key != NETRC and not _LOGIN.fullmatch(key)}
    files = dict(spec.files)
    if PYPROJECT in files:
        files[PYPROJECT] = redact(files[PYPROJECT].decode()).encode()
    if LOCK_FILE in files:
        files[LOCK_FILE] = _redact_lock(files[LOCK_FILE])
    return replace(
        spec,
        requirements=tuple(map(redact, spec.requirements)),
        constraints=tuple(map(redact, spec.constraints)),
        files=files,
        index=index,
    )
