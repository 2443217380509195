"""What is left out when a kernel is compared with a fresh import: its machinery, caches, and the process's own.

Everything that is not named here is compared, in any library. So a gap in these tables gives a needless doubt or a
larger snapshot, while a wrong entry gives a silent difference. Add an entry only for what cannot change a result.
"""

from __future__ import annotations

import asyncio
import functools
import os
import re
import sys
import types
from typing import Any

from .reducers.base import attributes_of, is_installed, module_of

MACHINERY = ("raykernels", "ipykernel", "jupyter_client", "zmq", "debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle")
"""The packages that run a kernel. Every kernel has its own instances of their classes."""
_NOT_COMPARED = re.compile(
    rf"({'|'.join(MACHINERY)}|__main__|__mp_main__|_pydev\w+|pydev\w+|jupyter_core|jedi|parso|prompt_toolkit|psutil"
    r"|inotify_simple|ray(?!\.(data|tune|train|serve)\b)|_frozen_importlib|_cython_\w+|cython_runtime)(\..*)?"
)
_CACHE = re.compile(r"cache|memo(?!ry)", re.I)
_ABOUT_A_CACHE = re.compile(r"conf|setting|option|param|dir|default|polic", re.I)
_ID = re.compile(r"(^|_)(pid|tid)$", re.I)

EVERYWHERE = frozenset(
    [
        "__builtins__",
        "__spec__",
        "__loader__",
        "__cached__",
        "__file__",
        "__path__",
        "__all__",
        "__doc__",
        "__annotations__",
        "__warningregistry__",
        "__slotnames__",
        "_abc_impl",
        "__pyx_capi__",
        "__pyx_vtable__",
        "__test__",
    ]
)
"""The attributes that are ignored in any object."""
# Attributes, by the module or class that has them. A class's name also stands for its instances and subclasses.
_IGNORED = {
    "<shell>": "user_ns_hidden user_module ns_table history_manager execution_count last_execution_result "
    "last_execution_succeeded _last_traceback _last_traceback_during_displayhook starting_dir ipython_dir home_dir "
    "profile_dir db builtin_trap display_trap payload_manager tempfiles tempdirs _parent_header _parent_header_global "
    "_orig_sys_module_state _orig_sys_modules_main_mod sys_excepthook rl_next_input "
    "_sys_modules_keys _last_input_line _parent_header_context",
    "IPython.core.completer.Completer": "namespace global_namespace matches line_buffer text_until_cursor",
    "IPython.core.completer": "__main__",
    "IPython.core.history.HistoryManager": "outputs _instances",
    "IPython.core.magics.script.ScriptMagics": "event_loop _event_loop_finalizer bg_processes",
    "IPython.core.tbtools.TBTools": "tb",
    "IPython.core.ultratb.SyntaxTB": "last_syntax_error",
    "IPython.extensions.autoreload.AutoreloadMagics": "_reloader loaded_modules",
    "IPython.utils._process_posix.ProcessHandler": "sh _sh",
    "asyncio.events": "_event_loop_policy",
    "asyncio.tasks": "_all_tasks _current_tasks _scheduled_tasks",
    "_asyncio": "_all_tasks _current_tasks _scheduled_tasks",
    "concurrent.futures.process": "_threads_wakeups",
    "concurrent.futures.thread": "_threads_queues",
    "inspect": "modulesbyfile _filesbymodname",
    "joblib.externals.loky.process_executor": "_threads_wakeups process_pool_executor_at_exit",
    "joblib.externals.loky.reusable_executor": "_executor _executor_kwargs",
    "joblib.externals.loky.backend.resource_tracker": "_resource_tracker",
    "logging.Handler": "_closed",
    "logging": "_handlerList _handlers _at_fork_reinit_lock_weakset",
    "matplotlib.axes._base._AxesBase": "_shared_axes _twinned_axes",
    "mpl_toolkits.mplot3d.axes3d.Axes3D": "_shared_axes",
    "multiprocessing.forkserver": "_forkserver",
    "multiprocessing.heap.BufferWrapper": "_heap",
    "multiprocessing.process": "_current_process _children _dangling",
    "multiprocessing.resource_tracker": "_resource_tracker",
    "multiprocessing.spawn": "_python_exe",
    "multiprocessing.util": "_finalizer_registry _afterfork_registry",
    "multiprocessing.process.BaseProcess": "_config",
    "numpy._core._multiarray_umath": "_extobj_contextvar",  # which is a setting
    "numpy._core.umath": "_extobj_contextvar",
    "numpy._core._ufunc_config": "_extobj_contextvar",
    "site": "PREFIXES USER_BASE USER_SITE ENABLE_USER_SITE",
    "subprocess": "_active",
    "sys": "path_importer_cache argv orig_argv path modules prefix exec_prefix executable _base_executable _home flags "
    "last_type last_value last_traceback last_exc",
    "sysconfig": "_CONFIG_VARS _CONFIG_VARS_INITIALIZED _PREFIX _EXEC_PREFIX",
    "tempfile": "tempdir _name_sequence",
    "threading": "_active _limbo _dangling _shutdown_locks _threading_atexits _main_thread",
    "threading.Thread": "_ident _native_id _is_stopped _tstate_lock _handle _os_thread_handle",
    "threading.Condition": "_waiters",  # a waiter of this process would take the notification of one in the next
    "time": "timezone altzone daylight tzname",
    "tornado.ioloop.IOLoop": "_ioloop_for_asyncio _pending_tasks",
    "tqdm.std.tqdm": "monitor _lock",
    "tqdm.std.TqdmDefaultWriteLock": "mp_lock",
    "traitlets.config.loader.Config": "IPKernelApp HistoryManager",
    "weakref.finalize": "_registry _registered_with_atexit _dirty _index_iter",
}
_OWNERS: dict[str, set[str]] = {}
for _owner, _names in _IGNORED.items():
    for _name in _names.split():
        _OWNERS.setdefault(_name, set()).add(_owner)


def roots(shell: Any) -> dict[str, Any]:
    """Objects besides modules that every kernel has one of. Only the first two are compared."""
    found = {"<shell>": shell, "<comms>": sys.modules["comm"].get_comm_manager(), "<environ>": os.environ}
    found["<loop>"] = asyncio.get_event_loop()
    found["<log>"] = shell.kernel.log
    found |= {f"<{name}>": getattr(sys, name) for name in ("__stdin__", "__stdout__", "__stderr__")}
    # The states of these generators are settings, since code in C refers to them.
    for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")):
        if name in attributes_of(sys.modules.get(module)):
            found[f"<{module}>"] = getattr(sys.modules[module], name)
    return found


def is_compared(name: str, root: Any) -> bool:
    if name.startswith("<"):
        return name in ("<shell>", "<comms>")
    return not (name.endswith(":") or _NOT_COMPARED.fullmatch(name) or type(root).__name__ == "_LazyModule")


def is_opaque(kind: type) -> bool:
    """Whether the instances of a class are part of the kernel's machinery, or its connection to Ray."""
    module = module_of(kind)
    is_rays = (module, kind.__name__) == ("ray._private.worker", "Worker")
    return is_rays or module.partition(".")[0] in MACHINERY or issubclass(kind, asyncio.AbstractEventLoop)


def is_ours(value: Any) -> bool:
    """Whether raykernels put this function or object in place. It does so again in the next kernel."""
    if issubclass(type(value), (type, str, int, tuple, list, dict)):
        return False
    if type(value) is types.MethodType:
        value = value.__func__
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__")).partition(".")[0] == "raykernels"
    kind = type(value)
    return kind.__name__ == "IPKernelApp" or (
        module_of(kind).startswith("raykernels.") and kind.__name__ != "OutStream"
    )


def is_ignored(owner: Any, signature: Any, attribute: Any) -> bool:
    owners = _OWNERS.get(attribute)
    if not owners:
        return False
    kind = owner if issubclass(type(owner), type) else type(owner)
    return not owners.isdisjoint((signature, *(f"{module_of(base)}.{base.__name__}" for base in kind.__mro__)))


@functools.cache
def may_be_left_out(key: Any) -> bool:
    return key in _OWNERS or key == "cell_contents" or is_cache(key)


def is_cache(attribute: Any) -> bool:
    return type(attribute) is str and bool(_CACHE.search(attribute)) and not _ABOUT_A_CACHE.search(attribute)


def is_looked_up(value: Any) -> bool:
    """Whether a value only stands for something that compiled code or threadpoolctl found, and will find again."""
    return type(value).__name__ in ("_FuncPtr", "EnumTypeWrapper", "ThreadpoolController", "PyCapsule")


def is_address(value: Any) -> bool:
    """Linux puts the heap at 0x55… or 0xaa…, and mappings at 0x7… or 0xff…."""
    return type(value) is int and value % 8 == 0 and (value >> 40 in (0x55, 0x56, 0xAA, 0xFF) or value >> 44 == 7)


def has_address(value: Any) -> bool:
    """Whether a value is an address, or a collection of addresses, or a pair or the like with one in it."""
    if type(value) is tuple and len(value) < 5:
        return any(map(is_address, value))
    return is_address(value) or (type(value) in (list, set, frozenset) and bool(value) and all(map(is_address, value)))


def is_of_process(label: Any, value: Any) -> bool:
    """Whether a number differs in every process: an address, a process's id, or the hash of a string."""
    if type(value) is not int or type(label) is not str:
        return is_address(value)
    return is_address(value) or ("hash" in label and abs(value) > 2**32) or bool(_ID.search(label))


@functools.cache
def is_local_file(path: str) -> bool:
    return not path.startswith("<") and not is_installed(path)
