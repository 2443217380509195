"""Sizes, durations and amounts, as people write and read them."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Mapping

from .errors import InvalidRequest

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}([eE]\+?\d{{1,2}})?\s*(?:([kmgtpKMGTP])([iI])?)?([bB])?")
_DURATION_PART = re.compile(rf"{_NUMBER}\s*(ms|s|min|m|h|d)\s*")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_amount(value: object, what: str) -> float:
    """A finite number that is not negative, given as a number or as text."""
    try:
        if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
            raise ValueError
        amount = float(value)
    except (ValueError, OverflowError):
        raise InvalidRequest(f"{what} must be a number, not {value!r}.") from None
    if not math.isfinite(amount) or amount < 0:
        raise InvalidRequest(f"{what} must be a finite number, zero or more, not {value!r}.")
    return amount


def parse_size(value: object, what: str = "The size") -> int:
    """Bytes. `4Gi` and `4GiB` are binary, `4G` and `4 GB` decimal, Docker's `4g` and `512m` binary."""
    if not isinstance(value, str):
        return int(parse_amount(value, what))
    match = _SIZE.fullmatch(value.strip())
    if not match or len(value) > 40:
        raise InvalidRequest(f"{what} must be a size such as 512Mi, 4Gi or 4G, not {value!r}.")
    number, exponent, prefix, binary, suffix = match.groups()
    amount = float(number + (exponent or ""))
    if prefix is None:
        return int(amount)
    # Kubernetes and SI both write the decimal kilo in lower case.
    docker = prefix.islower() and prefix != "k" and suffix != "B"
    return round(amount * (1024 if binary or docker else 1000) ** ("kmgtp".index(prefix.lower()) + 1))


def parse_duration(value: object, what: str = "The duration") -> float:
    """Seconds, from a number or from `90s`, `15m`, `1h30m`."""
    if not isinstance(value, str) or re.fullmatch(_NUMBER, value.strip()):
        return parse_amount(value, what)
    text = value.strip().lower()
    if not text or len(text) > 40 or _DURATION_PART.sub("", text):
        raise InvalidRequest(f"{what} must be seconds or a duration such as 90s, 15m or 1h30m, not {value!r}.")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def format_duration(seconds: float) -> str:
    """The two largest units: `0.5s`, `45s`, `1h30m`."""
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for large, small in ("dh", "hm", "ms"):
        count, rest = divmod(whole, int(_SECONDS[large]))
        if count:
            rest //= int(_SECONDS[small])
            return f"{count}{large}" + (f"{rest}{small}" if rest else "")
    return f"{whole}s"


def exact_size(size: float) -> str | int:
    """Write a size in the largest unit that loses nothing."""
    units = [(1024**power, f"{prefix}i") for power, prefix in enumerate("KMGTP", 1)]
    return next((f"{int(size) // unit}{name}" for unit, name in units[::-1] if size and size % unit == 0), int(size))


def exact_duration(seconds: float) -> str | float:
    """Write a duration in the largest unit that loses nothing."""
    unit = next((unit for unit in "dhms" if 0 < seconds < 2**53 and seconds % _SECONDS[unit] == 0), None)
    return f"{int(seconds // _SECONDS[unit])}{unit}" if unit else float(seconds) or 0


def format_names(names: Iterable[str], most: int) -> str:
    """Return the first few names and the number of the others, as in "a, b and 3 more"."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if listed[most:] else "")


def format_amount(resource: str, amount: float) -> str:
    return format_size(amount) if resource == "memory" else f"{amount:g}"


def format_resources(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={format_amount(name, amount)}" for name, amount in resources.items()) or "nothing"
