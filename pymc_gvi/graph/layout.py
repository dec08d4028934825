"""Where each free variable sits in a flat, unconstrained vector."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable


@dataclass(frozen=True)
class Slot:
    """One free variable. ``input`` stands for its unconstrained value in graphs."""

    name: str
    value_name: str
    input: Variable
    shape: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def discrete(self) -> bool:
        return not self.input.dtype.startswith("float")

    def read(self, thetas: np.ndarray) -> np.ndarray:
        """Return this variable at each of the flat draws."""
        values = thetas[:, self.columns].reshape(len(thetas), *self.shape)
        return values.round().astype(self.input.dtype) if self.discrete else values


class Layout:
    """The continuous variables in the model's order, and then the discrete ones."""

    def __init__(self, variables: Iterable[tuple[str, str, Variable, tuple[int, ...]]]) -> None:
        self._slots: dict[str, Slot] = {}
        self.width = 0
        for variable in sorted(variables, key=lambda v: not v[2].dtype.startswith("float")):
            slot = self._slots[variable[0]] = Slot(*variable, start=self.width)
            self.width += slot.size
        self.continuous = [slot for slot in self if not slot.discrete]
        #: The number of continuous coordinates, which is the dimension of q.
        self.size = sum(slot.size for slot in self.continuous)

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots.values())

    def __getitem__(self, name: str) -> Slot:
        return self._slots[name]

    @property
    def shapes(self) -> list[list]:
        """The name and shape of each unconstrained variable, as JSON would hold them."""
        return [[slot.value_name, list(slot.shape)] for slot in self]

    def only(self, names: Iterable[str]) -> "Layout":
        """Return the layout of some of the variables by themselves."""
        slots = [self[name] for name in names]
        return Layout((slot.name, slot.value_name, slot.input, slot.shape) for slot in slots)

    def indices(self, names: Iterable[str]) -> np.ndarray:
        """Return the columns of the named variables, in the order given."""
        columns = np.arange(self.width)
        return np.concatenate([columns[:0], *(columns[self[name].columns] for name in names)])

    def marks(self, names: Iterable[str]) -> np.ndarray:
        """Say of each continuous coordinate whether it belongs to one of the named variables."""
        return np.isin(np.arange(self.size), self.indices(names))

    def name_at(self, column: int) -> str:
        return next(slot.name for slot in self if column < slot.columns.stop)

    def split(self, theta: Variable) -> dict[Variable, Variable]:
        """Return each continuous variable as a graph of one flat draw."""
        parts = pt.split(theta, [x.size for x in self.continuous], n_splits=len(self.continuous))
        parts = parts if isinstance(parts, list) else [parts]
        return {
            x.input: pt.specify_shape(part if len(x.shape) == 1 else part.reshape(x.shape), x.shape)
            for x, part in zip(self.continuous, parts, strict=True)
        }

    def joined(self, values: dict[Variable, Variable]) -> Variable:
        """Invert :meth:`split`."""
        return pt.concatenate([values[x.input].ravel() for x in self.continuous])

    def read(self, thetas: np.ndarray) -> dict[Variable, np.ndarray]:
        return {slot.input: slot.read(thetas) for slot in self}
