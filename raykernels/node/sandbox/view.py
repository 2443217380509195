"""What a sandbox sees of the node's files and devices."""

from __future__ import annotations

import glob
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import environment
from ..protocol import SandboxSpec
from . import device_files

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/var/cache/fontconfig"),
    *("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage"),
)
# Named one by one: the rest of /etc may hold secrets, and their owner is the user that kernels run as.
_ETC = """
    ld.so.cache ld.so.conf ld.so.conf.d alternatives passwd group nsswitch.conf hosts host.conf gai.conf resolv.conf
    services protocols localtime timezone os-release debian_version mime.types profile bash.bashrc inputrc terminfo
    ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust
    ca-certificates crypto-policies fonts pip.conf uv ipython matplotlibrc python3* R java-* texmf OpenCL vulkan
""".split()  # noqa: SIM905
_NAMED_BY = (
    *("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "JAVA_HOME", "R_HOME", "R_LIBS*", "JUPYTER_PATH"),
    *("SSL_CERT_*", "*_CA_BUNDLE", "PIP_CERT", "PIP_CONFIG_FILE", "RAYKERNELS_WORKING_DIR"),
)


def readable(spec: SandboxSpec) -> list[Path]:
    """Return the paths that a sandbox may read: the system's, this Python's, and those that the operator lists."""
    import uv  # here, so that kernels do not inherit it from their template

    patterns = [*_SYSTEM, *(f"/etc/{name}" for name in _ETC), *(device_files.READABLE if spec.gpus else ())]
    ours = [sys.prefix, sys.base_prefix, os.path.realpath(sys.executable), str(Path(__file__).parents[2]), *sys.path]
    ours.append(uv.find_uv_bin())
    ours += [path for value in environment.matching(os.environ, _NAMED_BY).values() for path in value.split(":")]
    # These folders contain private files, so they stay hidden even if they are on a search path.
    private = [Path(os.path.expanduser(path)).resolve() for path in ("~", "/tmp", "/etc", tempfile.gettempdir())]
    found = [Path(path) for pattern in patterns for path in glob.glob(pattern)]
    for path in (Path(path) for path in ours if os.path.isabs(path) and os.path.exists(path)):
        # A variable may name /dev/null to mean no file, and a sandbox has a /dev of its own.
        if not any(folder.is_relative_to(path.resolve()) for folder in private) and not path.is_char_device():
            found += [path, path.resolve()]
    return _outermost(_without_hidden([*found, *map(Path, spec.readable)], spec.hidden))


def writable(spec: SandboxSpec) -> list[Path]:
    return [*_without_hidden(map(Path, spec.writable), spec.hidden), Path(spec.scratch)]


def _without_hidden(paths: Iterable[Path], hidden: Iterable[str]) -> Iterator[Path]:
    """Yield the paths that are not hidden. A folder that contains a hidden path is replaced by its other entries."""
    hidden = list(hidden)
    for path in paths:
        real = os.path.realpath(path)
        if real in hidden:
            continue
        if any(secret.startswith(real.rstrip("/") + "/") for secret in hidden):
            yield from _without_hidden((child for child in sorted(path.iterdir()) if not child.is_symlink()), hidden)
        else:
            yield path


def _outermost(paths: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths)):
        if not (kept and path.is_relative_to(kept[-1])):
            kept.append(path)
    return kept
