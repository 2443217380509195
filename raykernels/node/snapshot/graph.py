"""The objects that modules and the shell hold, read as a graph that two processes can compare.

A `Reader` gives each object a signature and parts: its attributes, and then its items. Each part has a key that means
the same in any process, so a path of keys from a module names an object there too. A part that cannot change, such as
a number or a simple function, is a leaf, and a token stands for it. Any other part is a node of its own.

With pandas and scikit-learn there are 60,000 nodes and 300,000 parts, so the common cases take few calls.
Reading runs no property and no `__getattr__` of Python's.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import contextvars
import functools
import gc
import importlib
import itertools
import marshal
import re
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import classes, exempt
from .digests import ATOMS, digest
from .leaves import Tokenizer
from .reducers.base import attributes_of, is_native, module_of, named, qualified_name

ATTRIBUTE, ITEM = 0, 1
Path = tuple[Any, ...]
"""The name of a root, and then a pair of `ATTRIBUTE` or `ITEM` and a key for each step."""
Shape = tuple[Any, list[Any], list[Any], int, list[Any], bool]
"""A signature, the parts' keys and tokens, how many are attributes, the parts, and whether the object is immutable.

The token of a node is None. Items that are all leaves and have no keys of their own have one key and token together.
"""
Node = tuple[Any, list[Any], list[Any], int, dict[int, int]]
"""The first four of a `Shape`, and the number of each part that is a node, by its place."""
Graph = tuple[dict[str, int], list[Node]]
"""The number of each root's node, and the nodes."""

WEAK = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_KEYS = frozenset(map(id, (str, int)))
_FIELDS: dict[type, tuple[str, ...]] = {
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
}
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque, tuple, frozenset)
_PLAIN = (object, types.SimpleNamespace, threading.local)
_NOTHING: dict[str, Any] = {}
_ALL = ["all"]
_NO_VALUE = [None]
_CONTENTS = ["cell_contents"]
_OF_METHOD = ["__func__", "__self__"]
_LONG_TABLE = 100
_NO_PARTS: list[Any] = []


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would otherwise scan the whole heap many times during a walk."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def members(container: Any) -> list[Any]:
    """What a list, set, deque or tuple holds, whatever its subclass overrides."""
    if type(container) in (list, tuple, set):
        return list(container)
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    return list(base.__iter__(container))


def spell(path: Path) -> str:
    """A path as a user would write it."""
    text = path[0].strip("<:>")
    for side, key in path[1:]:
        text += f".{key}" if side == ATTRIBUTE else f"[{key!r}]" if id(type(key)) in _KEYS else "[…]"
    return re.sub(r"\._trait_values\['(\w+)'\]", r".\1", text)


class Reader:
    """Reads the objects of this process. `roots` are the modules, their namespaces, and `exempt.roots`."""

    def __init__(self, shell: Any) -> None:
        self.roots: dict[str, Any] = exempt.roots(shell)
        modules = [(name, module) for name, module in sys.modules.copy().items() if module is not None]
        modules.sort(key=lambda item: attributes_of(item[1]).get("__name__") != item[0])  # an alias comes last
        for name, module in modules:
            self.roots[name] = module
            if issubclass(type(module), types.ModuleType):
                self.roots[f"{name}:"] = attributes_of(module)
        self._root_names = {id(obj): name for name, obj in reversed(self.roots.items())}
        # The commonest types have readers of their own, which make few calls.
        self._readers: dict[int, Callable[[Any], Shape]] = {
            id(dict): self._read_dictionary,
            id(list): self._read_sequence,
            id(tuple): self._read_sequence,
            id(types.CellType): self._read_cell,
            id(types.FunctionType): self._read_function,
            id(types.MethodType): self._read_method,
        }
        self._found: dict[int, tuple[Any, Shape]] = {}
        """What `find` has read, since many paths share their first steps."""
        self.tokens = Tokenizer((types.MethodType, *_FIELDS)).tokens

    def read(self, obj: Any) -> Shape:
        if id(obj) in self._root_names:
            name = self._root_names[id(obj)]
            return self._shape(name, attributes_of(obj) if exempt.is_compared(name, obj) else _NOTHING)
        try:
            reader = self._readers[id(type(obj))]
        except KeyError:
            reader = self._readers[id(type(obj))] = self._reader_of(type(obj))
        return reader(obj)

    def find(self, path: Path) -> Any:
        """The object at a path, which may come from another process."""
        root = path[0]
        if root not in self.roots:
            module = importlib.import_module(root.removesuffix(":"))
            self.roots[root] = vars(module) if root.endswith(":") else module
        obj = self.roots[root]
        for side, key in path[1:]:
            if issubclass(type(obj), types.ModuleType):
                parts = attributes_of(obj)
            else:
                if id(obj) not in self._found:
                    self._found[id(obj)] = obj, self.read(obj)
                _, keys, _, split, values, _ = self._found[id(obj)][1]
                parts = dict(itertools.islice(zip(keys, values, strict=True), *((split, None) if side else (split,))))
            if key not in parts:
                raise LookupError(f"there is no {spell(path)} any more")
            obj = parts[key]
        return obj

    def describe(self) -> Graph:
        """The whole graph, as data that `marshal` can write."""
        objects = list({id(obj): obj for obj in self.roots.values()}.values())
        numbers = {id(obj): number for number, obj in enumerate(objects)}
        nodes = []
        for obj in objects:  # which grows meanwhile
            signature, keys, tokens, split, values, _ = self.read(obj)
            children = {}
            for place, token in enumerate(tokens):
                if token is None:
                    part = values[place]
                    children[place] = number = numbers.setdefault(id(part), len(objects))
                    if number == len(objects):
                        objects.append(part)
            nodes.append((signature, keys, tokens, split, children))
        return {name: numbers[id(obj)] for name, obj in self.roots.items()}, nodes

    def keys(self, mapping: Any) -> dict[Any, Any]:
        """A dictionary's own keys, by those that stand for them in any process."""
        own = list(_base_iterator(mapping)(mapping))
        return dict(zip(self._portable(own), own, strict=True))

    def _portable(self, keys: list[Any]) -> list[Any]:
        for key in keys:
            if type(key) is not str and type(key) is not int:
                break
        else:
            return keys
        labels = self._labels(keys, self.tokens(keys))
        return [key if id(type(key)) in _KEYS else label for key, label in zip(keys, labels, strict=True)]

    def _labels(self, values: list[Any], tokens: list[Any]) -> list[Any]:
        """Keys that follow from contents and not from positions, since a list made from a set has any order."""
        counts: dict[Any, int] = {}
        labels = []
        for value, token in zip(values, tokens, strict=True):
            label = self._label(value) if token is None else token
            counts[label] = count = counts.get(label, 0) + 1
            labels.append((label, count))
        return labels

    def _label(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type):
            return type.__repr__(value)
        if kind is types.FunctionType:
            return value.__code__.co_name, value.__code__.co_firstlineno
        if kind is tuple or kind is types.MethodType or kind is weakref.ref:
            held = list(value) if kind is tuple else [value() if kind is weakref.ref else value.__func__]
            return tuple(self._labels(held, self.tokens(held)))
        if id(value) in self._root_names:
            return self._root_names[id(value)]
        signature = kind.__name__
        if kind is list or kind is dict:  # Its own labels would take long, and may lead back here.
            leaves = self.tokens(value if kind is list else value.values())
        else:
            is_container = issubclass(kind, (dict, list, set, collections.deque))
            signature, keys, tokens, *_ = (
                self._shape(signature, attributes_of(value)) if is_container else self.read(value)
            )
            parts = zip(keys, tokens, strict=True)
            leaves = [token for key, token in parts if token is not None and not exempt.is_of_process(key, token)]
        return signature, zlib.crc32(marshal.dumps(leaves, 2))

    def _shape(self, signature: Any, attributes: Mapping[str, Any], is_immutable: bool = False) -> Shape:
        if not attributes:
            return signature, _NO_PARTS, _NO_PARTS, 0, _NO_PARTS, is_immutable
        parts = attributes.copy()  # type: ignore[attr-defined]
        for name in parts.keys() & exempt.EVERYWHERE:
            del parts[name]
        values = [*parts.values()]
        return signature, [*parts], self.tokens(values), len(values), values, is_immutable

    def _with_entries(self, shape: Shape, mapping: Any) -> Shape:
        signature, keys, tokens, split, values, _ = shape
        own = list(_base_iterator(mapping)(mapping))
        items = list(
            dict.values(mapping) if type(mapping) is dict else map(dict.__getitem__, itertools.repeat(mapping), own)
        )
        return signature, keys + self._portable(own), tokens + self.tokens(items), split, values + items, False

    def _with_members(self, shape: Shape, container: Any) -> Shape:
        signature, keys, tokens, split, values, is_immutable = shape
        items = members(container)
        found = self.tokens(items)
        if None in found:
            if any(token is None and exempt.is_ours(item) for item, token in zip(items, found, strict=True)):
                items = [item for item in items if not exempt.is_ours(item)]
                found = self.tokens(items)
            labels = self._labels(items, found)
            if issubclass(type(container), (set, frozenset)) and items:
                # Members that look alike cannot be told apart in another process, so they count as leaves.
                alike = {label for label, count in labels if count > 1}
                found = [False if label in alike else token for (label, _), token in zip(labels, found, strict=True)]
                ordered = sorted(zip(labels, found, items, strict=True), key=lambda part: repr(part[0]))
                labels, found, items = map(list, zip(*ordered, strict=True))
            return signature, keys + labels, tokens + found, split, values + items, is_immutable
        whole = frozenset(found) if issubclass(type(container), (set, frozenset)) else tuple(found)
        return signature, [*keys, "all"], [*tokens, whole], split, [*values, None], is_immutable

    def _reader_of(self, kind: type) -> Callable[[Any], Shape]:
        name = qualified_name(kind)
        shape = self._shape
        if issubclass(kind, abc.ABCMeta):
            return lambda cls: shape(type.__repr__(cls), _with_registered(cls))
        if issubclass(kind, type):
            return lambda cls: shape(type.__repr__(cls), _namespace_of(cls))
        if type(kind) is type and kind in _ATTRIBUTES:  # Another metaclass may have made it unhashable.
            return lambda obj: shape(name, _ATTRIBUTES[kind](obj), kind in (re.Pattern, types.MappingProxyType))
        if issubclass(kind, WEAK):
            return lambda obj: (name, _ALL, [len(obj)], 0, _NO_VALUE, False)
        if exempt.is_opaque(kind):
            # A trial has ipykernel's own classes, where a kernel has subclasses of them.
            name = next(
                (qualified_name(base) for base in kind.__mro__ if module_of(base).startswith("ipykernel")), name
            )
            return lambda obj: shape(f"{name} {obj.name}" if name.endswith("OutStream") else name, _NOTHING)
        base = next(filter(is_native, kind.__mro__))
        if type(base) is type and base in _FIELDS:
            return lambda obj: shape(name, {field: getattr(obj, field) for field in _FIELDS[base]}, True)
        attributes = _attribute_reader(kind)
        if base in _CONTAINERS:
            add = self._with_entries if issubclass(base, dict) else self._with_members
            is_immutable = base in (tuple, frozenset) and not kind.__dictoffset__
            return lambda obj: add(shape(name, attributes(obj), is_immutable), obj)
        if base in _PLAIN or issubclass(kind, (types.ModuleType, BaseException)):
            return lambda obj: shape(name, attributes(obj))
        if base is int:  # SQLAlchemy's symbols are the hashes of their names, which differ in every process.
            return lambda obj: shape((name, int.bit_length(obj) > 40 or int.__repr__(obj)), attributes(obj))
        return lambda obj: shape((name, digest(obj)), attributes(obj))

    def _read_dictionary(self, mapping: dict[Any, Any]) -> Shape:
        if not mapping:
            return "builtins.dict", _NO_PARTS, _NO_PARTS, 0, _NO_PARTS, False
        values = [*mapping.values()]
        return "builtins.dict", self._portable([*mapping]), _rows(values) or self.tokens(values), 0, values, False

    def _read_sequence(self, items: Any) -> Shape:
        is_tuple = type(items) is tuple
        name = "builtins.tuple" if is_tuple else "builtins.list"
        if not items or ATOMS.issuperset(map(id, map(type, items))):
            return name, _ALL, [marshal.dumps(items, 2)], 0, _NO_VALUE, is_tuple
        if not is_tuple and (rows := _rows(items)):
            return name, [*range(len(rows))], rows, 0, [*items], False
        return self._with_members((name, [], [], 0, [], is_tuple), items)

    def _read_cell(self, cell: types.CellType) -> Shape:
        values = gc.get_referents(cell)
        return "builtins.cell", _CONTENTS if values else _NO_PARTS, self.tokens(values), len(values), values, False

    def _read_method(self, method: types.MethodType) -> Shape:
        values = [method.__func__, method.__self__]
        return "builtins.method", _OF_METHOD, self.tokens(values), 2, values, True

    def _read_function(self, function: types.FunctionType) -> Shape:
        code = function.__code__
        # A user's module may have been edited since it was imported, so its code is compared too.
        edition = zlib.crc32(marshal.dumps(code, 2)) if exempt.is_local_file(code.co_filename) else 0
        signature = module_of(function), code.co_name, code.co_firstlineno, edition
        attributes = function.__dict__ | {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        _, keys, tokens, split, values, _ = self._shape(signature, attributes)
        if cells := function.__closure__:
            keys += code.co_freevars
            tokens += [None] * len(cells)
            values += cells
        return signature, keys, tokens, split, values, False


def _rows(items: Any) -> list[bytes] | None:
    """The tokens of a long table's rows, such as a colour map's. As nodes they would be a sixth of the graph."""
    if len(items) < _LONG_TABLE or not all(type(item) is list for item in items):
        return None
    if not ATOMS.issuperset(map(id, map(type, itertools.chain.from_iterable(items)))):
        return None
    return [marshal.dumps(row, 2) for row in items]


def _base_iterator(mapping: Any) -> Any:
    return (collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict).__iter__


def _namespace_of(cls: type) -> Mapping[str, Any]:
    is_fixed = cls.__flags__ & (1 << 8) or not cls.__flags__ & (1 << 9)  # an immutable type, or a static one
    return _NOTHING if is_fixed else type.__dict__["__dict__"].__get__(cls)


def _with_registered(base: type) -> Mapping[str, Any]:
    """An abstract class keeps its virtual subclasses in C."""
    parts = dict(_namespace_of(base))
    for virtual in sorted(classes.registered(base), key=qualified_name):
        if named(virtual) or not is_native(virtual):  # Otherwise only an import can have registered it.
            key = f"{classes.REGISTERED}{qualified_name(virtual)})"
            while key in parts:
                key += "'"
            parts[key] = virtual
    return parts


def _attribute_reader(kind: type) -> Callable[[Any], Mapping[str, Any]]:
    slots = {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }
    # A class that no module names can be reached only through its instances.
    extra = {} if is_native(kind) or named(kind) else {"__class__": kind}
    if not slots and not extra:
        return attributes_of if kind.__dictoffset__ or issubclass(kind, threading.local) else lambda obj: _NOTHING

    def read(obj: Any) -> Mapping[str, Any]:
        found = {**attributes_of(obj), **extra}
        for name, slot in slots.items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(obj)
        return found

    return read


def _value_of_variable(variable: contextvars.ContextVar[Any]) -> dict[str, Any]:
    return {"value": variable.get()} if variable in contextvars.copy_context() else _NOTHING


_ATTRIBUTES: dict[type, Callable[[Any], dict[str, Any]]] = {
    types.MappingProxyType: lambda proxy: {"mapping": gc.get_referents(proxy)[0]},
    contextvars.ContextVar: _value_of_variable,
    re.Pattern: lambda pattern: {"pattern": pattern.pattern, "flags": pattern.flags},
}
