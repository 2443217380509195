"""What has changed in modules and in the shell since they were imported, and which objects are still their own.

The kernel's objects are matched, one to one, with the graph of a process that has only imported the same modules.
An object with a match is saved as a path. Each attribute or item without a match is a `Change`.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import itertools
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from . import classes, exempt
from .graph import ATTRIBUTE, ITEM, WEAK, Graph, Path, Reader, Shape, members, spell
from .reducers.base import attributes_of, context, is_installed

_DESCRIPTOR = re.compile(r"(^|_)(fd|fileno)$")
_ABSENT = object()
_SENTINELS = {"math": ["nan"], "numpy": ["nan"], "argparse": ["SUPPRESS"], "optparse": ["SUPPRESS_HELP"]}

Step = tuple[int, int, Any]
"""The number of an object, `ATTRIBUTE` or `ITEM`, and the key of one of its parts."""


class Change(NamedTuple):
    """A call that repeats one change in the next kernel. Making it twice does no harm."""

    name: str
    function: Callable[..., object]
    arguments: tuple[Any, ...]
    is_optional: bool = False
    """Whether it can be dropped without a doubt, if it cannot be saved."""

    def apply(self) -> None:
        self.function(*self.arguments)


class Comparison:
    """Compares this process with a fresh one. The results are `changes`, `doubts`, and the objects in `owned`."""

    def __init__(self, reader: Reader, graph: Graph) -> None:
        self._reader = reader
        roots, self._nodes = graph
        self._root_count = max(roots.values()) + 1
        self.changes: list[Change] = []
        self.doubts: dict[str, str] = {}
        self.owned: dict[int, int] = {}
        """The number of each matched object's node, by the object's id. One that has no node has a negative number."""
        self.objects: dict[int, Any] = {}
        """The matched objects, by number."""
        self.modules = {name for name in roots if exempt.is_compared(name, reader.roots.get(name))}
        self._steps: dict[int, Any] = {}
        """How each number was reached: by a `Step`, or as the root with this name."""
        self._parts: dict[int, list[Any]] = {}
        """The parts that match, by the number of the object that has them."""
        self._queue: collections.deque[tuple[Any, int, Shape]] = collections.deque()
        self._collections: collections.deque[tuple[Any, int, Shape]] = collections.deque()
        self._caches: list[tuple[Any, int, Step]] = []
        self._replaced: dict[Any, Step] = {}
        """Where a fresh process has each class, stream or compiled function that this one has replaced."""
        self._upgraded: set[str] = set()
        for name, root in reader.roots.items():
            if id(root) not in self.owned:
                is_fresh = name in roots and roots[name] not in self.objects
                self._bind(root, roots[name] if is_fresh else None, name)
                if is_fresh:
                    self._queue.append((root, roots[name], reader.read(root)))
        # What has a name is matched under that name, before it is met in a list or a set.
        while self._queue or self._collections:
            self._compare(*(self._queue or self._collections).popleft())
        for cache in self._caches:  # last, since one may have been reached under another name
            self._adopt(*cache)
            self._forget_stale_entries(*cache)
        self._bind_sentinels()
        # Carrying the differences between two versions of a package would mix them.
        self.changes = [change for change in self.changes if change.name.partition(".")[0] not in self._upgraded]

    def path(self, number: int) -> Path:
        steps = []
        while type(step := self._steps[number]) is not str:
            number = step[0]
            steps.append(step[1:])
        return (step, *reversed(steps))

    def claim(self, obj: Any) -> bool:
        """Add an object to `owned` if it is a matched leaf, or a cell kept it aside and put another in its place."""
        if self._reader.tokens([obj])[0] is not None and self._claim_leaf(obj):
            return True
        if issubclass(type(obj), type) or type(obj).__name__ == "OutStream":
            mark = self._reader.read(obj)[0]
        else:
            mark = self._reader.tokens([obj])[0] if callable(obj) else None
        if mark not in self._replaced:
            return False
        step = self._replaced.pop(mark)
        if self._parts_of(step[0])[step[1:]][1] in self.objects:
            return False
        self._bind(obj, None, step)
        return True

    def _claim_leaf(self, obj: Any) -> bool:
        number = self._holders.get(id(obj))
        if number is None:
            return False
        _, keys, tokens, split, values, _ = self._reader.read(self.objects[number])
        fresh = self._parts_of(number)
        for place, value in enumerate(values):
            step = number, int(place >= split), keys[place]
            if value is obj and tokens[place] and fresh.get(step[1:]) == (tokens[place], None):
                self._bind(obj, None, step)
                return True
        return False

    @functools.cached_property
    def _holders(self) -> dict[int, int]:
        """The number of the first object that was found to hold each matched leaf, by the leaf's id."""
        numbers = sorted(self._parts, reverse=True)
        parts = [self._parts[number] for number in numbers]
        repeated = itertools.chain.from_iterable(map(itertools.repeat, numbers, map(len, parts)))
        return dict(zip(map(id, itertools.chain.from_iterable(parts)), repeated, strict=True))

    def _bind(self, obj: Any, number: int | None, step: Step | str) -> None:
        if number is None:
            number = -1 - len(self.owned)
        self.owned[id(obj)] = number
        self.objects[number] = obj
        self._steps[number] = step

    def _bind_sentinels(self) -> None:
        """Match the few numbers and strings that are compared by identity, as in `np.nan in values`."""
        for module, names in _SENTINELS.items():
            number = self.owned.get(id(sys.modules.get(module)), -1)
            for name in names if number >= 0 else ():
                value = attributes_of(self.objects[number]).get(name)
                fresh_token, _ = self._parts_of(number).get((ATTRIBUTE, name), (None, None))
                if self._reader.tokens([value]) == [fresh_token] and id(value) not in self.owned:
                    self._bind(value, None, (number, ATTRIBUTE, name))

    def _adopt(self, obj: Any, fresh: int, step: Step) -> None:
        """Take an object for the fresh one in its place, without comparing them."""
        if fresh not in self.objects and id(obj) not in self.owned:
            self._bind(obj, fresh, step)

    def _forget_stale_entries(self, cache: Any, fresh: int, step: Step) -> None:
        """An import may put into a cache what a later change made wrong, and what this process has dropped since."""
        if self.objects.get(fresh) is cache and issubclass(type(cache), dict) and self._nodes[fresh][1]:
            _, keys, tokens, split, _, _ = self._reader.read(cache)
            entries = dict(zip(keys[split:], tokens[split:], strict=True))
            for (side, key), (token, _) in self._parts_of(fresh).items():
                if side == ITEM and token is not None and entries.get(key) != token and not exempt.is_address(key):
                    self._note(fresh, (side, key), remove_item, (cache, key))

    def _parts_of(self, number: int) -> dict[tuple[int, Any], tuple[Any, int | None]]:
        """The token of each part of a fresh node, and its number if it is a node, by side and key."""
        _, keys, tokens, split, children = self._nodes[number]
        return {(int(place >= split), key): (tokens[place], children.get(place)) for place, key in enumerate(keys)}

    def _matches(self, obj: Any, fresh: int, step: Step) -> bool:
        """Match an object with a node if both are free and alike. A mutable one's parts are compared later."""
        if exempt.may_be_left_out(step[2]):
            if self._is_ignored(step):
                self._adopt(obj, fresh, step)
                return True
            if self._is_cache(obj, step):
                self._caches.append((obj, fresh, step))
                return True
        key = id(obj)
        if self.owned.get(key) == fresh:
            return True
        shape = signature, keys, tokens, split, values, is_immutable = self._reader.read(obj)
        node = self._nodes[fresh]
        if signature != node[0]:
            return False
        is_alike = tokens == node[2] and keys == node[1] and split == node[3]
        if is_immutable:
            return is_alike and self._matches_immutable(obj, fresh, step, shape)
        if fresh in self.objects or key in self.owned:
            return False
        self.owned[key] = fresh
        self.objects[fresh] = obj
        self._steps[fresh] = step
        if is_alike and not node[4] and not _is_table(shape):  # It has only leaves, and they match.
            self._parts[fresh] = values
        elif keys and type(keys[-1]) is tuple:
            self._collections.append((obj, fresh, shape))
        else:
            self._queue.append((obj, fresh, shape))
        return True

    def _matches_immutable(self, obj: Any, fresh: int, step: Step, shape: Shape) -> bool:
        self._steps.setdefault(fresh, step)
        self.objects.setdefault(fresh, obj)
        if not self._nodes_match(fresh, shape):
            if self.objects[fresh] is obj:
                del self.objects[fresh]
            return False
        self._parts.setdefault(fresh, shape[4])
        if type(obj) is not tuple:
            self.owned.setdefault(id(obj), fresh)
        return True

    def _nodes_match(self, number: int, shape: Shape) -> bool:
        """Match the parts that are nodes, in an object whose keys and tokens are those of its own node."""
        _, keys, _, split, values, _ = shape
        owned = self.owned
        for place, fresh in self._nodes[number][4].items():
            part = values[place]
            if owned.get(id(part)) != fresh and not self._matches(
                part, fresh, (number, 0 if place < split else 1, keys[place])
            ):
                return False
        return True

    def _compare(self, obj: Any, number: int, shape: Shape) -> None:
        _, keys, tokens, split, values, _ = shape
        node = self._nodes[number]
        is_alike = keys == node[1] and tokens == node[2] and split == node[3]
        if is_alike and not _is_table(shape) and self._nodes_match(number, shape):
            self._parts[number] = values
            return
        matched = self._parts[number] = []
        fresh_parts = self._parts_of(number)
        differences: dict[tuple[int, Any], Any] = {}
        for place, (key, token, value) in enumerate(zip(keys, tokens, values, strict=True)):
            step = number, int(place >= split), key
            fresh_token, fresh = fresh_parts.pop(step[1:], (_ABSENT, None))
            if token is not None and token == fresh_token:
                matched.append(value)
                if type(value) is list and id(value) not in self.owned:  # The pickler asks no `claim` about a list.
                    self._bind(value, None, step)
            elif token is None and fresh is not None and self._matches(value, fresh, step):
                continue
            elif self._is_to_be_carried(value, fresh_token, fresh, step):
                differences[step[1:]] = value
        for (side, key), (_, fresh) in fresh_parts.items():
            # A fresh process may have imported a submodule that this one has not.
            is_root = side == ATTRIBUTE and fresh is not None and fresh < self._root_count
            step = number, side, key
            if not (is_root or exempt.is_address(key) or self._is_ignored(step) or self._is_cache({}, step)):
                differences[side, key] = _ABSENT
        self._note_differences(obj, number, differences, keys[split:])

    def _note_differences(
        self, obj: Any, number: int, differences: dict[tuple[int, Any], Any], items: list[Any]
    ) -> None:
        kind = type(obj)
        fresh_items = self._nodes[number][1][self._nodes[number][3] :]
        own_keys = self._reader.keys(obj) if issubclass(kind, dict) else {}
        for (side, key), value in differences.items():
            if side == ATTRIBUTE:
                arguments = (obj, key) if value is _ABSENT else (obj, key, value)
                is_lazy = any(type(vars(base).get(key)) is functools.cached_property for base in kind.__mro__)
                is_lazy |= exempt.is_looked_up(value)
                self._note(number, (side, key), set_attribute, arguments, is_lazy)
            elif issubclass(kind, dict) and value is _ABSENT:
                if type(key) is tuple and (key[0], 2) in fresh_items:
                    self.doubts[spell(self.path(number))] = "a key has been removed that cannot be told from others"
                else:
                    self._note(number, (side, key), remove_item, (obj, key))
            elif issubclass(kind, dict) and not exempt.has_address(own_keys[key]):
                self._note(number, (side, key), set_item, (obj, own_keys[key], value))
        has_changed = any(side == ITEM for side, _ in differences)
        if issubclass(kind, dict):
            in_fresh_order = [key for key in dict.fromkeys(fresh_items + items) if key in own_keys]
            if items != in_fresh_order and self._is_local(number):
                self._note(number, None, reorder, (obj, list(own_keys.values())))
        elif issubclass(kind, WEAK) and has_changed:
            self._note(number, None, refill, (obj, list(obj.items() if hasattr(obj, "items") else obj)), True)
        elif kind is types.FunctionType and has_changed:
            self.doubts[spell(self.path(number))] = "its closure has changed"
        elif (has_changed or items != fresh_items) and not exempt.has_address(obj):
            self._note(number, None, refill, (obj, [item for item in members(obj) if not exempt.is_ours(item)]))

    def _is_ignored(self, step: Step) -> bool:
        number, side, attribute = step
        if side == ITEM:
            if self._steps[number][-1] == "_trait_values":  # where traitlets keeps an object's attributes
                number = self._steps[number][0]
            elif type(self.objects[number]).__name__ != "Config":
                return False
        return exempt.is_ignored(self.objects[number], self._nodes[number][0], attribute)

    def _is_cache(self, value: Any, step: Step) -> bool:
        """A library's cache is a table. A number or another object with such a name may well be a setting."""
        number, side, attribute = step
        if attribute == "cell_contents":  # A closure's variable has its name in the function.
            attribute = self._steps[number][-1]
        is_table = side == ATTRIBUTE and issubclass(type(value), (dict, set, list, *WEAK))
        return is_table and exempt.is_cache(attribute) and not self._is_local(number)

    def _is_to_be_carried(self, value: Any, fresh_token: Any, fresh: int | None, step: Step) -> bool:
        """Decide about a part that differs from the fresh one, or that a fresh process lacks."""
        number, _, key = step
        if self._is_ignored(step) or self._is_cache(value, step) or exempt.is_address(key):
            return False
        if type(value) is not int and exempt.has_address(value):  # a table of ids, which an import makes again
            return False
        if exempt.is_ours(value):
            if fresh_token is not _ABSENT and id(value) not in self.owned:
                self._bind(value, None, step)
            return False
        root = self._steps[number]
        if key == "__version__" and type(root) is str and "." not in root and type(value) is type(fresh_token) is str:
            self._upgraded.add(root)
            self.doubts[root] = f"version {value} is loaded, and the kernel would wake with {fresh_token}"
        if fresh is not None or type(fresh_token) is tuple:
            self._replaced.setdefault(fresh_token or self._nodes[fresh or 0][0], step)
        if exempt.is_address(value) or (type(value) is int and type(key) is str and _DESCRIPTOR.search(key)):
            if type(fresh_token) is not int or fresh_token <= 0:
                self.doubts[spell((*self.path(number), step[1:]))] = "it is a handle of this process"
            return False
        return not exempt.is_of_process(key, value) or (self._is_local(number) and "hash" not in key)

    def _is_local(self, number: int) -> bool:
        while type(step := self._steps[number]) is not str:
            number = step[0]
        file = attributes_of(self.objects[number]).get("__file__")
        return type(file) is str and not is_installed(file)

    def _note(
        self,
        number: int,
        step: Any,
        function: Callable[..., object],
        arguments: tuple[Any, ...],
        is_optional: bool = False,
    ) -> None:
        path = (*self.path(number), step) if step else self.path(number)
        is_cache = any(side == ATTRIBUTE and exempt.is_cache(key) for side, key in path[1:])
        is_optional |= is_cache and not self._is_local(number)
        self.changes.append(Change(spell(path), function, arguments, is_optional))


def _is_table(shape: Shape) -> bool:
    """Whether an object's items are lists that count as leaves."""
    return bool(shape[4]) and type(shape[4][0]) is list and shape[2][0] is not None


# Snapshots name the functions below.


def set_attribute(obj: Any, name: str, *value: Any) -> None:
    """Set an attribute, or without a value delete it, past any `__setattr__` that the object's class defines."""
    kind = type(obj)
    if issubclass(kind, type):
        classes.assign(obj, name, *value)
    elif kind is contextvars.ContextVar:
        if value:
            obj.set(*value)
    elif kind is types.FunctionType and name in ("__defaults__", "__kwdefaults__"):
        setattr(obj, name, *(value or [None]))
    elif name == "__class__":
        object.__dict__["__class__"].__set__(obj, *value)
    elif kind is types.CellType or type(getattr(kind, name, None)) is types.MemberDescriptorType:
        if value:
            getattr(kind, name).__set__(obj, *value)
        else:
            with contextlib.suppress(AttributeError, ValueError):
                getattr(kind, name).__delete__(obj)
    elif value:
        attributes_of(obj)[name] = value[0]
    else:
        attributes_of(obj).pop(name, None)


def _base_of(mapping: Any) -> Any:
    return collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict


def set_item(mapping: Any, key: Any, value: Any) -> None:
    _base_of(mapping).__setitem__(mapping, key, value)


def remove_item(mapping: Any, label: Any) -> None:
    keys = _reader().keys(mapping) if type(label) is tuple else {label: label}
    if label in keys and dict.__contains__(mapping, keys[label]):
        _base_of(mapping).__delitem__(mapping, keys[label])


def _reader() -> Reader:
    if "reader" not in context.notes:
        context.notes["reader"] = Reader(sys.modules["IPython"].get_ipython())
    return context.notes["reader"]


def reorder(mapping: Any, keys: list[Any]) -> None:
    for key in keys:
        if dict.__contains__(mapping, key):
            value = dict.__getitem__(mapping, key)
            _base_of(mapping).__delitem__(mapping, key)
            set_item(mapping, key, value)


def refill(container: Any, items: list[Any]) -> None:
    if issubclass(type(container), WEAK):
        container.update(items)
        return
    base: Any = next(base for base in (list, set, collections.deque) if issubclass(type(container), base))
    ours = [(index, item) for index, item in enumerate(members(container)) if exempt.is_ours(item)]
    items = list(items)
    for index, item in ours:
        items.insert(index, item)
    base.clear(container)
    (base.update if base is set else base.extend)(container, items)
