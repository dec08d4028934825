"""Which rows of an observed variable count, and how many times each."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

#: A table is written out to at most this many rows, unless it has more lines.
MOST_WRITTEN = 12_000


@dataclass(frozen=True, eq=False)
class RowWeights:
    """The rows that count. One that is held out or has a weight of 0 is not listed.

    Attributes
    ----------
    size
        The number of rows in the data.
    index, counts
        The positions of the rows that count, in order, and how many times each does.
    scale
        How many rows of a larger whole each stands for, as a subsample's or a minibatch's do.
    is_survey
        Whether a row of weight 3 is one draw that stands for three, and not three equal draws.
    """

    size: int
    index: np.ndarray
    counts: np.ndarray
    scale: float = 1.0
    is_survey: bool = False

    @classmethod
    def even(cls, size: int, scale: float = 1.0) -> "RowWeights":
        return cls(size, np.arange(size), np.broadcast_to(1.0, size), scale)

    def __len__(self) -> int:
        return len(self.index)

    def times(self, factors: np.ndarray) -> "RowWeights":
        """Multiply the weights by a factor for each row of the data."""
        counts = self.counts * factors[self.index]
        return replace(self, index=self.index[counts > 0], counts=counts[counts > 0])

    def without(self, rows: np.ndarray) -> "RowWeights":
        return self.times(np.isin(np.arange(self.size), rows, invert=True))

    def as_survey(self) -> "RowWeights":
        """Scale the weights so that they add up to the effective number of rows (Kish, 1965)."""
        factor = self.counts.sum() / (self.counts**2).sum()
        return replace(self, counts=factor * self.counts, is_survey=True)

    @cached_property
    def is_even(self) -> bool:
        return bool((self.counts == 1).all())

    @property
    def is_whole(self) -> bool:
        """Whether every row counts once."""
        return self.is_even and len(self) == self.size

    @property
    def repeats(self) -> np.ndarray:
        """How many independent draws each listed row is."""
        return np.ones(len(self)) if self.is_survey else self.counts

    @property
    def total(self) -> float:
        """The number of rows, if they were written out."""
        return float(self.repeats.sum())

    @property
    def one_draw(self) -> np.ndarray:
        """The weight that each listed row loses if one of its draws is left out."""
        return self.counts / np.maximum(self.repeats, 1)

    def filled(self, values: np.ndarray, blank: float = 0.0) -> np.ndarray:
        """Put the listed rows' values in their places among all the rows."""
        whole = np.full((self.size, *values.shape[1:]), blank)
        whole[self.index] = values
        return whole

    def written_out(self) -> np.ndarray:
        """List each row as often as it counts, or in proportion if that would be too many."""
        if self.is_even:
            return self.index
        size = np.clip(round(self.counts.sum()), len(self), max(len(self), MOST_WRITTEN))
        return self.index[_spaced(self.counts, size)]

    def sample(self, size: int, rng: np.random.Generator) -> "RowWeights":
        """Return at most ``size`` rows that stand for all, drawn in proportion to their weights."""
        if len(self) <= size:
            return self
        order = rng.permutation(len(self))
        places, counts = np.unique(order[_spaced(self.counts[order], size)], return_counts=True)
        scale = self.scale * self.counts.sum() / size
        return RowWeights(self.size, self.index[places], counts.astype(float), scale)

    def part(self, places: np.ndarray) -> "RowWeights":
        """Return the listed rows at these places, scaled up to stand for all."""
        scale = self.scale * len(self) / len(places)
        return replace(self, index=self.index[places], counts=self.counts[places], scale=scale)


def _spaced(counts: np.ndarray, size: int) -> np.ndarray:
    """Return the places of evenly spaced points along the running total of the counts."""
    return np.searchsorted(counts.cumsum(), (np.arange(size) + 0.5) * counts.sum() / size)
