"""The refusal, the warning and the log that every part of the package shares."""

import logging
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from math import inf
from numbers import Integral, Real
from types import ModuleType

# A child of PyMC's logger, so that it prints where pm.sample does.
log = logging.getLogger("pymc.gvi")


class GVIError(ValueError):
    """A refusal. The message names the variable or argument, the cause and the remedy."""


class ConvergenceWarning(UserWarning):
    """The fit was returned, but should not be trusted. The message says what to try."""


def quoted(names: Iterable[object]) -> str:
    """List names for a message."""
    return ", ".join(map(repr, names))


def check_number(name: str, value: object, above: float = 0, below: float = inf) -> None:
    """Refuse anything but a number strictly between the two bounds."""
    if isinstance(value, bool) or not isinstance(value, Real) or not above < float(value) < below:
        bounds = f"above {above:g}" if below == inf else f"between {above:g} and {below:g}"
        raise GVIError(f"{name} must be a finite number {bounds}, got {value!r}.")


def check_count(name: str, value: object) -> None:
    """Refuse anything but a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise GVIError(f"{name} must be a positive integer, got {value!r}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    package = module.partition(".")[0]
    if find_spec(package) is None:
        raise ImportError(
            f"This needs {package}, which comes with pymc_gvi's {extra!r} extra. Run "
            f'`pip install ".[{extra}]"` in a clone of pymc_gvi, or `pip install {package}`.'
        )
    return import_module(module)
