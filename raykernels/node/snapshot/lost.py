"""Objects that did not come back. A `Lost` takes the place of each, so that whatever holds it is still there.

One that failed to load keeps the pickle instructions that failed, with their operands. `retry` runs them again, once
the user has mended the cause, and puts the object in its place. A later snapshot keeps the instructions too.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import io
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, BinaryIO, NoReturn

from ..inkernel.transfer import explain
from .reducers.base import attributes_of, module_of

Step = tuple[bytes, list[Any], list[Any] | None]
"""An instruction, its operands on the stack, and those after the last mark."""

_OPERANDS = {pickle.STACK_GLOBAL: 2, pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.READONLY_BUFFER: 1}
_FILLERS = {
    pickle.BUILD: 2,
    pickle.APPEND: 2,
    pickle.SETITEM: 3,
    pickle.APPENDS: 1,
    pickle.SETITEMS: 1,
    pickle.ADDITEMS: 1,
}
_MARKED = (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)

missing: dict[str, Lost] = {}
"""The variables that are undefined because they did not load."""
missed_changes: list[Any] = []
"""The changes to modules that were not made, because they hold something that did not load."""


class Lost:
    """Stands where an object could not be saved or loaded. Using it raises an error that says why."""

    __slots__ = ("_reason", "_steps")

    def __init__(self, reason: str, steps: list[Step] | None = None) -> None:
        self._reason = reason
        self._steps = [] if steps is None else steps

    def __repr__(self) -> str:
        return f"<lost when the kernel moved or hibernated: {self._reason}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Lost, (self._reason, self._steps)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"This object was {repr(self)[1:-1]}.")

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(f"This object was {repr(self)[1:-1]}.")

    __call__ = __bool__ = __iter__ = __next__ = __len__ = __getitem__ = _refuse


def deferred(error: BaseException, function: Callable[..., Any], *arguments: Any) -> Lost:
    """What stands for the result of a call that raised."""
    return Lost(f"it does not come back ({explain(error)})", [(pickle.REDUCE, [function, arguments], None)])


def reason_of(lost: Lost) -> str:
    return lost._reason


def can_retry(lost: Lost) -> bool:
    return bool(lost._steps)


def _execute(step: Step) -> Any:
    """Run one instruction, and return what it leaves on the stack."""
    code, operands, marked = step
    machine: Any = pickle._Unpickler(io.BytesIO())
    machine.proto = 5
    machine.metastack = [list(operands)]
    machine.stack = list(operands if marked is None else marked)
    machine.append = machine.stack.append
    machine.dispatch[code[0]](machine)
    return machine.stack[-1]


def _needs(step: Step) -> list[Any]:
    """The objects that must be whole for an instruction to work. A list or a dictionary can hold a `Lost`."""
    code, operands, _ = step
    if code in _FILLERS:
        return operands[:1]
    return [operands[0], *operands[1]] if code != pickle.STACK_GLOBAL and len(operands) > 1 else operands[:1]


class Salvager(pickle._Unpickler):
    """An unpickler that goes on past objects that cannot be made. It is pure Python, so it is the second attempt."""

    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    dispatch = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: BinaryIO, buffers: list[Any]) -> None:
        super().__init__(file, buffers=buffers)
        self.unfilled: dict[int, Lost] = {}
        """What stands for each object that was made but could not be filled, by the object's id."""

    def _step(self, code: bytes) -> None:
        marked = self.pop_mark() if code in _MARKED else None
        count = _OPERANDS.get(code) or _FILLERS[code]
        step = code, self.stack[-count:], marked
        del self.stack[-count:]
        target = step[1][0]
        cause = next(
            filter(lambda one: type(one) is Lost, (self.unfilled.get(id(one), one) for one in _needs(step))), None
        )
        if cause is not None:
            reason = reason_of(cause)
        else:
            try:
                return self.stack.append(_execute(step))
            except (Exception, SystemExit) as error:
                reason = f"it does not come back ({explain(error)})"
        if code in _FILLERS:
            self._postpone(target, step, reason)
        self.stack.append(target if code in _FILLERS else Lost(reason, [step]))

    def _pop(self) -> None:
        """Pickle calls a state's setter as `setter(obj, state)`, and pops the result."""
        result = self.stack[-1] if self.stack else None
        pickle._Unpickler.dispatch[pickle.POP[0]](self)  # type: ignore[arg-type]
        if type(result) is Lost and result._steps and result._steps[0][0] == pickle.REDUCE and self.stack:
            arguments = result._steps[0][1][1]
            if len(arguments) == 2 and arguments[0] is self.stack[-1]:
                self._postpone(arguments[0], result._steps[0], result._reason)

    def _postpone(self, target: Any, step: Step, reason: str) -> None:
        if type(target) is not Lost:
            if id(target) not in self.unfilled:
                self.unfilled[id(target)] = Lost(reason, [(pickle.MEMOIZE, [target], None)])
            target = self.unfilled[id(target)]
        target._steps.append(step)


for _code in (*_OPERANDS, *_FILLERS):
    Salvager.dispatch[_code[0]] = lambda self, code=_code: self._step(code)  # type: ignore[misc]
Salvager.dispatch[pickle.POP[0]] = Salvager._pop  # type: ignore[assignment]


class Holdings:
    """Which objects hold which, as far as some values reach. The walk stays out of modules and of `boundary`."""

    def __init__(self, values: Iterable[Any], boundary: Collection[int] = ()) -> None:
        namespaces = {id(attributes_of(module)) for module in sys.modules.copy().values()}
        self.objects = {id(value): value for value in values}
        self._holders: dict[int, list[int]] = collections.defaultdict(list)
        waiting = list(self.objects.values())
        while waiting:
            obj = waiting.pop()
            kind = type(obj)
            is_library = kind is types.ModuleType or (issubclass(kind, type) and module_of(obj) != "__main__")
            if kind is Lost or is_library or id(obj) in namespaces or id(obj) in boundary:
                continue
            for part in _parts_of(obj):
                if not issubclass(type(part), (str, int, float)):
                    self._holders[id(part)].append(id(obj))
                    if id(part) not in self.objects:
                        self.objects[id(part)] = part
                        waiting.append(part)

    def lost(self) -> dict[int, Lost]:
        return {key: obj for key, obj in self.objects.items() if type(obj) is Lost}

    def spread(self, reasons: Mapping[int, str]) -> dict[int, str]:
        """Give the reason of each of some objects, by id, to all that hold it, however indirectly."""
        found = dict(reasons)
        waiting = collections.deque(found)
        while waiting:
            key = waiting.popleft()
            for holder in self._holders.get(key, ()):
                if holder not in found:
                    found[holder] = found[key]
                    waiting.append(holder)
        return found

    def replace(self, new: dict[int, Any]) -> None:
        """Put other objects in the places of some, by id. `new` gains the tuples that had to be made again."""
        waiting = list(new)
        while waiting:
            for key in set(self._holders.get(waiting.pop(), ())):
                holder = self.objects[key]
                if type(holder) is tuple:
                    new[key] = tuple(new.get(id(item), item) for item in holder)
                    waiting.append(key)
                else:
                    with contextlib.suppress(Exception):
                        _replace_within(holder, new)


def _parts_of(obj: Any) -> list[Any]:
    if type(obj).__name__ == "ndarray" and obj.dtype == object:
        return list(obj.flat)
    return gc.get_referents(obj)


def _replace_within(holder: Any, new: Mapping[int, Any]) -> None:
    if isinstance(holder, dict):
        items = [(new.get(id(key), key), new.get(id(value), value)) for key, value in holder.items()]
        holder.clear()
        holder.update(items)
    elif isinstance(holder, set):
        members = [new.get(id(item), item) for item in holder]
        holder.clear()
        holder.update(members)
    elif isinstance(holder, (list, collections.deque)) or type(holder).__name__ == "ndarray":
        places = getattr(holder, "flat", holder)
        for index, item in enumerate(list(places)):
            if id(item) in new:
                places[index] = new[id(item)]
    for name, value in list(attributes_of(holder).items()):
        attributes_of(holder)[name] = new.get(id(value), value)
    for base in type(holder).__mro__:  # slots, and the contents of a closure's cell
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType or name == "cell_contents":
                with contextlib.suppress(AttributeError, ValueError):
                    if id(slot.__get__(holder)) in new:
                        slot.__set__(holder, new[id(slot.__get__(holder))])


def retry(shell: Any) -> tuple[list[str], dict[str, str]]:
    """Load again what did not load. Returns the variables that are now whole, and why each other one is not."""
    namespace = shell.user_ns
    variables = missing | {name: value for name, value in namespace.items() if name not in shell.user_ns_hidden}
    holdings = Holdings([*variables.values(), *missed_changes, namespace.get("Out")], {id(shell)})
    pending = {key: lost for key, lost in holdings.lost().items() if lost._steps}
    affected = holdings.spread(dict.fromkeys(pending, ""))
    made: dict[int, Any] = {}
    for lost in pending.values():
        _remake(lost, made, {id(shell)})
    holdings.replace(made)
    remaining = holdings.spread({key: lost._reason for key, lost in pending.items() if key not in made})
    mended = []
    failures = {}
    for name, value in variables.items():
        if id(value) in affected:
            if id(value) in remaining:
                failures[name] = remaining[id(value)]
            else:
                namespace[name] = made.get(id(value), value)
                mended.append(name)
    for name in missing.keys() & namespace.keys():
        del missing[name]
    for change in missed_changes:
        if id(change) not in remaining:
            _, function, arguments, _ = made.get(id(change), change)
            function(*arguments)
    missed_changes[:] = [made.get(id(change), change) for change in missed_changes if id(change) in remaining]
    return mended, failures


def _remake(lost: Lost, made: dict[int, Any], begun: set[int]) -> None:
    """Run a `Lost`'s instructions, after those of any that they use. What succeeds goes into `made`.

    `begun` has the ids of what is not to be entered: the shell, and each `Lost` that this has been called for.
    """
    if id(lost) in made or id(lost) in begun or not lost._steps:
        return
    begun.add(id(lost))
    while lost._steps:
        holdings = Holdings([lost._steps[0]], begun)
        for other in holdings.lost().values():
            _remake(other, made, begun)
        replaced = dict(made)
        holdings.replace(replaced)
        step = replaced.get(id(lost._steps[0]), lost._steps[0])
        cause = next((one for one in _needs(step) if type(one) is Lost), None)
        try:
            result = step[1][0] if step[0] == pickle.MEMOIZE else cause if cause is not None else _execute(step)
        except (Exception, SystemExit) as error:
            result = cause = Lost(f"it does not come back ({explain(error)})")
        if cause is not None:
            lost._reason = cause._reason
            lost._steps[0] = step
            if id(lost) in made:  # It has been made, and is still to be filled.
                lost._steps.insert(0, (pickle.MEMOIZE, [made.pop(id(lost))], None))
            return
        made.setdefault(id(lost), result)
        del lost._steps[0]
