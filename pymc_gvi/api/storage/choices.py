"""Save a loss, a divergence or a family by its name and its fields, and find its class again."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from pymc_gvi.families.base import BoundFamily
from pymc_gvi.families.family import Family, UsersFamily


def encode_family(family: BoundFamily) -> tuple[dict[str, Any], np.ndarray]:
    """Return settings for JSON, and the entries of the integer arrays, which may be many."""
    source: Any = family.family if isinstance(family, UsersFamily) else family
    values = _fields(source) if is_dataclass(source) else None
    if values is None or any(np.asarray(x).dtype == object for x in values.values()):
        return {"family": family.name, "size": family.size, "options": None}, np.zeros(0, "int64")
    arrays = {name: x for name, x in values.items() if isinstance(x, np.ndarray | np.generic)}
    integers = {name: x for name, x in arrays.items() if x.dtype.kind == "i"}
    settings = {
        "family": family.name,
        "size": family.size if isinstance(family, UsersFamily) else None,
        "pattern": {name: list(x.shape) for name, x in integers.items()},
        "options": {
            name: [type(x).__name__, x.tolist() if name in arrays else x]
            for name, x in values.items()
            if name not in integers
        },
    }
    return settings, np.concatenate([np.zeros(0, "int64"), *map(np.ravel, integers.values())])


def decode_family(settings: Mapping[str, Any], numbers: np.ndarray) -> Any:
    """Invert :func:`encode_family`, or return None if some code is missing."""
    if settings.get("options", {}) is None:
        return None
    arguments: dict[str, Any] = {}
    for name, shape in settings["pattern"].items():
        part, numbers = np.split(numbers, [np.prod(shape, dtype=int)])
        arguments[name] = part.reshape(shape) if shape else int(part[0])
    for name, (kind, value) in settings.get("options", {}).items():
        rebuild: Any = {"ndarray": np.array, "tuple": tuple}.get(kind)
        arguments[name] = rebuild(value) if rebuild else value
    if (size := settings.get("size")) is None:
        ours = {getattr(x, "name", None): x for x in _subclasses(BoundFamily)}
        found = ours.get(settings["family"])
        return found and found(**arguments)
    found = _class_of(settings["family"], Family)
    return found and UsersFamily(found(**arguments), size)


def encode(choice: Any) -> Any:
    """Describe a choice, or a dict of them, for JSON. One that holds code has no options."""
    if isinstance(choice, Mapping):
        return [[_key(key), encode(value)] for key, value in choice.items()]
    options = _fields(choice)
    entries = (y for x in options.values() for y in (x if isinstance(x, list) else [x]))
    is_plain = all(isinstance(x, str | int | float | np.number | None) for x in entries)
    return {"name": type(choice).__name__, "options": options if is_plain else None}


def decode(saved: Any, base: type) -> Any:
    """Invert :func:`encode`, or return None if some code is missing."""
    if isinstance(saved, list):
        found = {k if isinstance(k, str) else tuple(k): decode(x, base) for k, x in saved}
        return None if None in found.values() else found
    kind = _class_of(saved["name"], base)
    return None if kind is None or saved["options"] is None else kind(**saved["options"])


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("pymc_gvi.")


def _fields(choice: Any) -> dict[str, Any]:
    return {x.name: getattr(choice, x.name) for x in fields(choice) if x.init}


def _key(key: Any) -> str | list:
    return [_key(x) for x in key] if isinstance(key, tuple) else getattr(key, "name", key)


def _class_of(name: str, base: type) -> Any:
    """Return the package's class of this name, or else the user's latest."""
    return {x.__name__: x for x in sorted(_subclasses(base), key=is_ours)}.get(name)


def _subclasses(base: Any) -> Iterator[type]:
    """Yield them so that the latest definition of a name, or the class that set it, comes last."""
    for child in base.__subclasses__():
        yield from _subclasses(child)
        yield child
