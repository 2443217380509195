"""What is installed in a folder of packages, and how to make a wheel of it again."""

from __future__ import annotations

import base64
import configparser
import csv
import hashlib
import io
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

SITE = f"lib/python3.{sys.version_info.minor}/site-packages"
"""Where a prefix keeps its packages."""
_INFO = re.compile(r"([^-]+)-([^-]+)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_WRITTEN_BY_INSTALLERS = ("RECORD", "INSTALLER", "REQUESTED", "uv_cache.json", "uv_build.json")


class Distribution(NamedTuple):
    version: str
    info: str
    """The path of its metadata folder."""


def node_sites() -> list[str]:
    """Return the folders of packages that this interpreter imports from."""
    return [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]


def node_state() -> tuple[tuple[str, int], ...]:
    """Return a value that changes when a package is installed in the node's environment. It serves as a cache's key."""
    return tuple((site, os.stat(site).st_mtime_ns) for site in node_sites() if os.path.isdir(site))


def distributions(sites: Iterable[str | Path]) -> dict[str, Distribution]:
    """Return what the folders hold, by normalised name. An earlier folder hides a later one."""
    found: dict[str, Distribution] = {}
    for site in filter(os.path.isdir, sites):
        for entry in os.listdir(site):
            if entry.endswith("-info") and (match := _INFO.fullmatch(entry)):
                name = match[1].lower().replace("_", "-").replace(".", "-")
                found.setdefault(name, Distribution(match[2], f"{site}/{entry}"))
    return found


def versions(sites: Iterable[str | Path]) -> dict[str, str]:
    return {name: distribution.version for name, distribution in distributions(sites).items()}


def contents(distribution: Distribution) -> dict[str, Path]:
    """Return a distribution's files, by the names that they would have in its wheel."""
    info = Path(distribution.info)
    if not ((info / "RECORD").is_file() and (info / "WHEEL").is_file()):
        return {}
    made = {f"{info.name}/{name}" for name in _WRITTEN_BY_INSTALLERS} | set(_entry_scripts(info))
    files = {}
    for row in csv.reader(io.StringIO((info / "RECORD").read_text("utf-8"))):
        if row and row[0] not in made and "__pycache__" not in row[0] and (info.parent / row[0]).is_file():
            name = row[0].replace("../../../bin/", f"{info.stem}.data/scripts/", 1)
            files[name.replace("../../../", f"{info.stem}.data/data/", 1)] = info.parent / row[0]
    return files


def _entry_scripts(info: Path) -> Iterator[str]:
    parser = configparser.RawConfigParser(delimiters="=", strict=False)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    parser.read(info / "entry_points.txt", "utf-8")
    for section in filter(parser.has_section, ("console_scripts", "gui_scripts")):
        yield from (f"../../../bin/{name}" for name in parser[section])


def digest(distribution: Distribution) -> str:
    """Hash the names and sizes of its files, but for those that differ between two installations of one wheel."""
    varying = (".dist-info/", ".data/scripts/")
    files = {name: file for name, file in contents(distribution).items() if not any(part in name for part in varying)}
    return hashlib.sha256(
        repr(sorted((name, file.stat().st_size) for name, file in files.items())).encode()
    ).hexdigest()


def pack(distribution: Distribution) -> tuple[str, bytes]:
    """Return the name and the bytes of a wheel that installs the same files. The same files give the same bytes."""
    info = Path(distribution.info)
    tags = [tag.split("-") for tag in re.findall(r"^Tag: (\S+)", (info / "WHEEL").read_text("utf-8"), re.M)]
    tag = "-".join(".".join(sorted(set(part))) for part in zip(*tags, strict=True)) or "py3-none-any"
    packed, record = io.BytesIO(), io.StringIO()
    rows = csv.writer(record)
    with zipfile.ZipFile(packed, "w") as wheel:
        for name, file in contents(distribution).items():
            data = file.read_bytes()
            if ".data/scripts/" in name:  # the installer puts the right interpreter in place of this word
                data = re.sub(rb"\A#!.*python.*", b"#!python", data)
            entry = zipfile.ZipInfo(name)
            entry.external_attr = file.stat().st_mode << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED, 1)
            checksum = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            rows.writerow([name, f"sha256={checksum}", len(data)])
        rows.writerow([f"{info.name}/RECORD", "", ""])
        wheel.writestr(zipfile.ZipInfo(f"{info.name}/RECORD"), record.getvalue())
    return f"{info.stem}-{tag}.whl", packed.getvalue()
