"""State that lives in C, where a comparison of Python's objects cannot see it: it is read and set through functions.

A setting is carried if its value differs from that in a fresh process.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..inkernel import forking, ray_workers, sizing
from . import exempt
from .changes import Change
from .digests import digest, is_plain
from .reducers.base import attributes_of, context


class _Setting(NamedTuple):
    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object] | None
    """Without this, a difference is a doubt."""
    is_inherited: bool = False
    """Whether a fresh process has it from the kernel, so that the two always agree. Then it is always carried."""


def _pair(module: str, getter: str, setter: str) -> _Setting:
    return _Setting(module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(value))


def _umask(os: Any) -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _signal_handlers(_: Any) -> dict[int, Any]:
    """ipykernel sets the handler of SIGINT around each request, and Ray sets that of SIGTERM when it starts."""
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals() - {signal.SIGINT}}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and not getattr(handler, "__module__", "").startswith(("ray.", "raykernels."))
    }


def _ignored_signals(_: Any) -> list[int]:
    """ipykernel ignores SIGINT between requests."""
    return [int(one) for one in signal.valid_signals() - {signal.SIGINT} if signal.getsignal(one) == signal.SIG_IGN]


def _stack_size(threading: Any) -> int:
    size = threading.stack_size()  # which also resets it
    threading.stack_size(size)
    return size


def _arguments(sys: Any) -> list[str] | None:
    return None if "-f" in sys.argv[1:2] else list(sys.argv)


def _temporary_folder(tempfile: Any) -> str | None:
    return None if tempfile.tempdir == os.environ.get("TMPDIR", "/tmp") else tempfile.tempdir


def _fill_context(decimal: Any, saved: Any) -> None:
    for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "flags", "traps"):
        setattr(decimal.getcontext(), name, getattr(saved, name))


def _ray_arguments(ray: Any) -> dict[str, Any] | None:
    if not ray.is_initialized():
        return None
    job = ray.get_runtime_context()
    given = sizing.last_ray_init
    if not given:  # Release 0.1 did not note them. What it uploaded goes with its job, and the hook adds it again.
        given = {"runtime_env": {key: value for key, value in job.runtime_env.items() if "gcs://" not in str(value)}}
    return given | {"namespace": job.namespace}


def _join_ray(ray: Any, arguments: dict[str, Any] | None) -> None:
    if arguments and not context.is_trial and not ray.is_initialized():
        ray.init(**arguments)


def _arrow_extension_types(arrow: Any) -> list[Any]:
    """The list has every type that was ever registered. Reading a schema shows which still are."""
    return [
        kind
        for kind in arrow.lib._python_extension_types_registry
        if not type(kind).__module__.startswith("pandas")  # It registers its own when it needs them.
        and isinstance(arrow.ipc.read_schema(arrow.schema([("a", kind)]).serialize())[0].type, arrow.ExtensionType)
    ]


def _register_arrow_types(arrow: Any, kinds: list[Any]) -> None:
    for kind in kinds:
        with contextlib.suppress(KeyError):
            arrow.register_extension_type(kind)


def _torch_device(torch: Any) -> Any:
    return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)


def _torch_backends(torch: Any) -> dict[str, Any]:
    flags = ("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32", "mkldnn.enabled")
    return {flag: functools.reduce(getattr, flag.split("."), torch.backends) for flag in flags}


def _set_torch_backends(torch: Any, flags: dict[str, Any]) -> None:
    for flag, value in flags.items():
        backend, name = flag.split(".")
        if getattr(getattr(torch.backends, backend), name) != value:
            setattr(getattr(torch.backends, backend), name, value)


def _thread_limits(threadpoolctl: Any) -> dict[str, int]:
    """Limits that a cell set. Those that follow from the grant are not carried."""
    granted = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))
    return {
        pool["prefix"]: pool["num_threads"]
        for pool in threadpoolctl.threadpool_info()
        if str(pool["num_threads"]) != granted
    }


def _compiler(ipython: Any) -> Any:
    return ipython.get_ipython().compile


_SETTINGS = {
    "ray.init": _Setting("ray", _ray_arguments, _join_ray),  # first, since a change may hold an object reference
    "ray_workers": _Setting("ray", lambda m: ray_workers.wanted(), lambda m, saved: ray_workers.want_again(saved)),
    "umask": _Setting("os", _umask, lambda m, mask: m.umask(mask), is_inherited=True),
    "sys.argv": _Setting("sys", _arguments, lambda m, argv: setattr(m, "argv", argv or m.argv)),
    "temporary folder": _Setting("tempfile", _temporary_folder, lambda m, folder: setattr(m, "tempdir", folder)),
    "recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "switch interval": _pair("sys", "getswitchinterval", "setswitchinterval"),
    "digits of an int": _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "sys.settrace": _Setting("sys", lambda m: (m.gettrace() is None, m.getprofile() is None), None),
    "signal handlers": _Setting("signal", _signal_handlers, lambda m, all: [m.signal(*one) for one in all.items()]),
    "ignored signals": _Setting(
        "signal", _ignored_signals, lambda m, all: [m.signal(one, m.SIG_IGN) for one in all], is_inherited=True
    ),
    "stack size": _Setting("threading", _stack_size, lambda m, size: m.stack_size(size)),
    "coroutine origins": _pair("sys", "get_coroutine_origin_tracking_depth", "set_coroutine_origin_tracking_depth"),
    "gc": _Setting(
        "gc", lambda m: context.notes.get("gc was enabled", True), lambda m, on: m.enable() if on else m.disable()
    ),
    "gc threshold": _Setting("gc", lambda m: m.get_threshold(), lambda m, values: m.set_threshold(*values)),
    "gc debugging": _pair("gc", "get_debug", "set_debug"),
    "locale": _Setting("locale", lambda m: m.setlocale(m.LC_ALL), lambda m, name: m.setlocale(m.LC_ALL, name)),
    "decimal context": _Setting("decimal", lambda m: m.getcontext().copy(), _fill_context),
    "csv field size": _pair("csv", "field_size_limit", "field_size_limit"),
    "socket timeout": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "tracemalloc": _Setting("tracemalloc", lambda m: m.is_tracing(), None),
    "random": _pair("random", "getstate", "setstate"),
    "compiler flags": _Setting(
        "IPython", lambda m: _compiler(m).flags, lambda m, on: setattr(_compiler(m), "flags", on)
    ),
    "numpy random": _Setting(
        "numpy.random",
        lambda m: (m.get_bit_generator(), m.get_state(legacy=False)),
        lambda m, state: (m.set_bit_generator(state[0]), m.set_state(state[1])),
    ),
    "numpy errors": _Setting("numpy", lambda m: m.geterr(), lambda m, modes: m.seterr(**modes)),
    "numpy error callback": _pair("numpy", "geterrcall", "seterrcall"),
    "numpy buffer size": _pair("numpy", "getbufsize", "setbufsize"),
    "scipy.special errors": _Setting("scipy.special", lambda m: m.geterr(), lambda m, modes: m.seterr(**modes)),
    "thread limits": _Setting("threadpoolctl", _thread_limits, lambda m, limits: m.threadpool_limits(limits)),
    "duckdb default connection": _pair("duckdb", "default_connection", "set_default_connection"),
    "polars options": _Setting(
        "polars", lambda m: m.Config.save(), lambda m, text: m.Config.load(text), is_inherited=True
    ),
    "pyarrow threads": _pair("pyarrow", "cpu_count", "set_cpu_count"),
    "pyarrow io threads": _pair("pyarrow", "io_thread_count", "set_io_thread_count"),
    "pyarrow memory pool": _Setting(
        "pyarrow",
        lambda m: m.default_memory_pool().backend_name,
        lambda m, name: m.set_memory_pool(getattr(m, f"{name}_memory_pool")()),
    ),
    "pyarrow extension types": _Setting("pyarrow", _arrow_extension_types, _register_arrow_types),
    "pyarrow functions": _Setting("pyarrow.compute", lambda m: m.list_functions(), None),
    "torch random": _pair("torch", "get_rng_state", "set_rng_state"),
    "torch cuda random": _Setting(
        "torch.cuda",
        lambda m: m.get_rng_state_all() if m.is_initialized() else [],
        lambda m, states: m.set_rng_state_all(states[: m.device_count()]),
    ),
    "torch default dtype": _pair("torch", "get_default_dtype", "set_default_dtype"),
    "torch default device": _Setting("torch", _torch_device, lambda m, device: m.set_default_device(device)),
    "torch gradients": _pair("torch", "is_grad_enabled", "set_grad_enabled"),
    "torch inference mode": _Setting("torch", lambda m: m.is_inference_mode_enabled(), None),
    "torch autocast": _Setting("torch", lambda m: (m.is_autocast_enabled("cpu"), m.is_autocast_enabled("cuda")), None),
    "torch denormals": _Setting("torch", lambda m: sys.float_info.min / 2 == 0, lambda m, on: m.set_flush_denormal(on)),
    "torch anomalies": _pair("torch", "is_anomaly_enabled", "set_anomaly_enabled"),
    "torch determinism": _pair("torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    "torch matmul precision": _pair("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    "torch backends": _Setting("torch", _torch_backends, _set_torch_backends),
}

# Nothing can read what these calls did. They are found in the text of cells and of local modules.
_UNREADABLE = {
    "polars": (r"\bset_random_seed\(", "its random seed cannot be read"),
    "duckdb": (r"(?i)\bsetseed\(", "its random seed cannot be read"),
    "cv2": (r"\bsetRNGSeed\(", "its random seed cannot be read"),
    "atexit": (r"\batexit\.register\b", "exit handlers cannot be read"),
    "codecs": (r"\bcodecs\.register(_error)?\(", "registered codecs cannot be read"),
    "sys": (r"\baddaudithook\(", "audit hooks cannot be read"),
    "os": (
        r"\bregister_at_fork\(|\bos\.(putenv|nice|sched_setaffinity)\(",
        "what a call did to this process cannot be read",
    ),
}


def _compiled_pairs() -> Iterator[tuple[str, _Setting]]:
    """Any library's public, compiled pairs of functions such as `get_level` and `set_level`."""
    for name, module in sys.modules.copy().items():
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or "._" in f".{name}" or not exempt.is_compared(name, module):
            continue
        namespace = attributes_of(module)
        for setter in [key for key in list(namespace) if type(key) is str and key.startswith("set")]:
            getter = "g" + setter[1:]
            functions = namespace[setter], namespace.get(getter)
            if all(type(one).__name__.endswith(("function_or_method", "nb_func")) for one in functions):
                yield f"{name}.{setter}", _pair(name, getter, setter)


def _values() -> Iterator[tuple[str, _Setting, Any]]:
    for name, setting in [*_SETTINGS.items(), *_compiled_pairs()]:
        if setting.module in sys.modules:
            with contextlib.suppress(Exception):  # This version of the library has no such setting.
                value = setting.get(sys.modules[setting.module])
                if name in _SETTINGS or is_plain(value):
                    yield name, setting, value


def read() -> dict[str, int]:
    """A digest of each setting, for `compare` in another process."""
    return {name: digest(value) for name, _, value in _values()}


def compare(fresh: dict[str, int], sources: list[str]) -> tuple[list[Change], dict[str, str]]:
    """The changes that make a fresh process's settings those of this one, and doubts about the rest."""
    changes = []
    doubts = {}
    for name, setting, value in _values():
        if setting.is_inherited or fresh.get(name) != digest(value):
            if setting.set:
                changes.append(Change(name, apply, (name, value)))
            elif name in fresh:
                doubts[name] = "it has changed, and cannot be set again"
    for module, (call, why) in _UNREADABLE.items():
        if module in sys.modules and any(re.search(call, source) for source in sources):
            doubts[module] = why
    if forking.is_forked() and attributes_of(sys.modules.get("torch.cuda")).get("_initialized"):
        doubts["torch cuda random"] = "an automatic checkpoint cannot read it"
    return changes, doubts


def apply(name: str, value: Any) -> None:
    """Snapshots name this function, and the keys of `_SETTINGS`."""
    module, _, setter = name.rpartition(".")
    setting = _SETTINGS.get(name) or _pair(module, "", setter)
    assert setting.set
    setting.set(importlib.import_module(setting.module), value)
