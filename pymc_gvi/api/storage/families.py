"""Save a family by its name and its fields, and find its class again."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from pymc_gvi.errors import GVIError
from pymc_gvi.families.base import BoundFamily
from pymc_gvi.families.family import Family, UsersFamily


def encode(family: BoundFamily) -> tuple[dict[str, Any], np.ndarray]:
    """Return settings for JSON, and the entries of the integer arrays, which may be many."""
    source: Any = family.family if isinstance(family, UsersFamily) else family
    values = {x.name: getattr(source, x.name) for x in fields(source) if x.init}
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


def decode(settings: Mapping[str, Any], numbers: np.ndarray) -> BoundFamily:
    arguments: dict[str, Any] = {}
    for name, shape in settings["pattern"].items():
        part, numbers = np.split(numbers, [np.prod(shape, dtype=int)])
        arguments[name] = part.reshape(shape) if shape else int(part[0])
    for name, (kind, value) in settings.get("options", {}).items():
        rebuild: Any = {"ndarray": np.array, "tuple": tuple}.get(kind)
        arguments[name] = rebuild(value) if rebuild else value
    if (size := settings.get("size")) is None:
        classes = {getattr(x, "name", None): x for x in _subclasses(BoundFamily)}
    else:
        classes = {x.__name__: x for x in _subclasses(Family)}
    if settings["family"] not in classes:
        raise GVIError(
            f"This fit is in the family {settings['family']!r}, which is not part of pymc_gvi. "
            "Import the module that defines it first."
        )
    family = classes[settings["family"]](**arguments)
    return family if size is None else UsersFamily(family, size)


def _subclasses(base: Any) -> Iterator[type]:
    """Yield them so that the latest definition of a name, or the class that set it, comes last."""
    for child in base.__subclasses__():
        yield from _subclasses(child)
        yield child
