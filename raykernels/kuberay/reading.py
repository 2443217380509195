"""Reads YAML by a schema: `4` and `"4"` mean the same, `1.10` stays 1.10, and a mistake is named with its line."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from msgspec import inspect

from ..config import decode_value, encode_value
from ..errors import InvalidRequest

MAX_BYTES = 2**20
MAX_VALUES = 50_000
"""The most values in a file, after expanding aliases, which let a small file stand for a huge one."""
MAX_DEPTH = 40
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    # Kubernetes reads these as a boolean or a number, although PyYAML does not.
    misread = re.fullmatch(r"[yYnN]|[-+]?\.?\d[\d_.]*([eE][-+]?\d+)?|0o[0-7]+", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else "'" if misread else None)


_Dumper.add_representer(str, _text)


def dump(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def documents(source: str | Path | Mapping[str, Any]) -> tuple[str, list[yaml.Node]]:
    """Return the source's name, and its documents that are not empty."""
    if isinstance(source, Mapping):
        try:
            return "The description", [_Dumper(None, sort_keys=False).represent_data(dict(source))]  # type: ignore[arg-type]
        except yaml.YAMLError as error:
            raise InvalidRequest(f"The description must be plain data: {error}.") from None
    try:
        with Path(source).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InvalidRequest(f"{source} is larger than 1 MiB, which no cluster's file is. Check the path.")
        return str(source), [node for node in yaml.compose_all(content, yaml.SafeLoader) if node.tag != _NULL]
    except OSError as error:
        raise InvalidRequest(f"Cannot read {source}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidRequest(f"{source}:{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise InvalidRequest(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InvalidRequest(f"{source} is nested more than {MAX_DEPTH} deep. Flatten it.") from None


class Reader:
    """Turns nodes into plain data of the shape that a msgspec type wants, and remembers where each value was."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._lines: dict[str, int] = {}
        self._left = MAX_VALUES

    def line(self, place: str) -> int | None:
        """Return the line of the value at `place`, or of the nearest value that contains it."""
        while place and place not in self._lines:
            place = re.sub(r"(^|[.\[])[^.\[]*$", "", place)
        return self._lines.get(place)

    def error(self, place: str, problem: str) -> InvalidRequest:
        line = self.line(place)
        return InvalidRequest(f"{self.source}{f':{line}' if line else ''}, at {place or 'the top level'}: {problem}")

    def read(self, node: yaml.Node, kind: inspect.Type, place: str = "", depth: int = 0) -> Any:
        self._count(1, depth)
        if node.start_mark and place:
            self._lines.setdefault(place, node.start_mark.line + 1)
        kind = _choose(kind, node)
        anything = isinstance(kind, inspect.AnyType)
        if isinstance(kind, inspect.CustomType):
            value = self.read(node, inspect.AnyType(), place, depth)
            try:
                return encode_value(decode_value(kind.cls, value))
            except InvalidRequest as error:
                raise self.error(place, str(error)) from None
        if isinstance(kind, inspect.StructType | inspect.DictType) or (anything and node.id == "mapping"):  # type: ignore[attr-defined]
            return self._map(node, kind, place, depth)
        if isinstance(kind, inspect.CollectionType) or (anything and isinstance(node, yaml.SequenceNode)):
            if not isinstance(node, yaml.SequenceNode):
                raise self.error(place, "this must be a list, as in [a, b].")
            each = getattr(kind, "item_type", kind)
            return [self.read(item, each, f"{place}[{at}]", depth + 1) for at, item in enumerate(node.value)]
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(place, "this must be a single value, not a list or a map.")
        return self._scalar(node, kind, place)

    def _count(self, values: int, depth: int) -> None:
        self._left -= values
        if self._left < 0 or depth > MAX_DEPTH:
            raise self.error("", f"it holds more than {MAX_VALUES:,} values, or {MAX_DEPTH} levels. Use fewer aliases.")

    def _entries(self, node: yaml.Node, place: str, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if node.tag == _NULL:
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self.error(place, "this must be a map, as in {name: value}.")
        self._count(1 + len(node.value), depth)
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(other, place, depth + 1) | merged
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(place, "a key here is a list or a map. Use a plain name.")
            if key.value in own:
                raise self.error(self._enter(place, key), "this key is given twice. Give it once.")
            own[key.value] = key, value
        return merged | own

    def _enter(self, place: str, key: yaml.Node) -> str:
        inner = f"{place}.{key.value}" if place else str(key.value)
        if key.start_mark:
            self._lines[inner] = key.start_mark.line + 1
        return inner

    def _map(self, node: yaml.Node, kind: inspect.Type, place: str, depth: int) -> dict[str, Any]:
        fields = {field.encode_name: field for field in getattr(kind, "fields", ())}
        data = {}
        for name, (key, value) in self._entries(node, place, depth).items():
            inner = self._enter(place, key)
            if not isinstance(kind, inspect.StructType):
                each = getattr(kind, "value_type", kind)
                if name == "env_vars":  # of a runtime_env, where Ray takes only text
                    each = inspect.type_info(dict[str, str])
            elif name not in fields:
                close = difflib.get_close_matches(name.lower(), fields, 1, 0.7)
                hint = f"Did you mean {close[0]}?" if close else f"Known here: {', '.join(fields)}."
                raise self.error(inner, f"there is no such key. {hint}")
            elif value.tag == _NULL:
                continue
            else:
                each = fields[name].type
            data[name] = self.read(value, each, inner, depth + 1)
        if missing := [name for name, field in fields.items() if field.required and name not in data]:
            raise self.error(place, f"{' and '.join(missing)} must be given.")
        return data

    def _scalar(self, node: yaml.ScalarNode, kind: inspect.Type, place: str) -> Any:
        text: str = node.value
        if isinstance(kind, inspect.StrType):
            return text
        if isinstance(kind, inspect.BoolType):
            if (truth := yaml.SafeLoader.bool_values.get(text.strip().lower())) is None:
                raise self.error(place, f"this must be true or false, not {text!r}.")
            return truth
        if isinstance(kind, inspect.LiteralType):
            if (chosen := {str(value): value for value in kind.values}.get(text)) is None:
                raise self.error(place, f"this must be {' or '.join(map(str, kind.values))}, not {text!r}.")
            return chosen
        if isinstance(kind, inspect.IntType | inspect.FloatType):
            return self._number(text.strip(), kind, place)
        if node.tag.endswith((":int", ":float", ":bool", ":null")):
            try:
                return yaml.SafeLoader("").construct_object(node)
            except (ValueError, KeyError, yaml.YAMLError):
                pass
        return text

    def _number(self, text: str, kind: inspect.IntType | inspect.FloatType, place: str) -> float:
        whole = isinstance(kind, inspect.IntType)
        if place.endswith((".mode", ".defaultMode")) and re.fullmatch(r"0o?[0-7]{1,4}", text):
            return int(text, 8)
        if not re.fullmatch(r"[-+]?\d{1,18}(\.0*)?" if whole else r"[-+]?(\d{1,18}\.?\d*|\.\d+)", text, re.A):
            raise self.error(place, f"this must be a {'whole ' * whole}number, not {text[:40]!r}.")
        number = int(text.partition(".")[0]) if whole else float(text)
        if kind.ge is not None and number < kind.ge:
            raise self.error(place, f"this must be {kind.ge:g} or more, not {text}.")
        if kind.le is not None and number > kind.le:
            raise self.error(place, f"this must be at most {kind.le:,}, not {text}.")
        return number


def _choose(kind: inspect.Type, node: yaml.Node) -> inspect.Type:
    if isinstance(kind, inspect.Metadata):
        return _choose(kind.type, node)
    if not isinstance(kind, inspect.UnionType):
        return kind
    options = [option for option in kind.types if not isinstance(option, inspect.NoneType)]
    if len(options) == 1:
        return _choose(options[0], node)
    if {type(option) for option in options} == {inspect.IntType, inspect.StrType}:  # a port's number, or its name
        return inspect.IntType() if isinstance(node.value, str) and node.value.isdigit() else inspect.StrType()
    return inspect.AnyType()
