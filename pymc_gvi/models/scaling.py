"""Standardise a regression's features, or warn where one prior scale does not suit them all."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_gvi.errors import quoted
from pymc_gvi.spreads import centres_and_sds

#: A prior crushes a coefficient if it takes off half, and this many standard errors.
CRUSHED = 2.0
#: Columns are in other units if their sds differ by this factor.
OTHER_UNITS = 10.0
#: The most features for which least squares is solved to look for that.
MAX_CHECKED = 2000


@dataclass(frozen=True)
class Scaling:
    """Gives the features an sd of 1. With an intercept, it also centres them and the response.

    Attributes
    ----------
    ones
        The coefficients that give a constant 1, or zeros if no feature is constant.
    """

    centres: np.ndarray
    scales: np.ndarray
    ones: np.ndarray
    level: float

    @classmethod
    def of(cls, design: np.ndarray, y: np.ndarray, skip_codes: bool) -> "Scaling":
        is_constant, ones = _constant(design), np.zeros(design.shape[1])
        ones[np.flatnonzero(is_constant)[:1]] = 1 / design[0, is_constant][:1]
        means, sds = centres_and_sds(design, skip_codes)
        centres = means * (ones.any() & ~is_constant)
        scales = np.hypot(means - centres, sds)
        scales[scales == 0] = 1
        return cls(centres, scales, ones, float(np.median(y)) * ones.any())

    def standardised(self, design: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (design - self.centres) / self.scales, y - self.level

    def raw(self, standard: TensorVariable) -> TensorVariable:
        """Return the coefficients of the raw features, from those of the standardised ones."""
        slopes = standard / self.scales
        return slopes + self.ones * (self.level - pt.dot(slopes, self.centres))


def warn_if_crushed(
    design: np.ndarray, y: np.ndarray, penalty: float, names: Sequence[str], stacklevel: int = 3
) -> None:
    """Compare least squares with ridge regression, which is the fit under a shared prior."""
    (rows, size), is_constant = design.shape, _constant(design)
    sds = design.std(axis=0)[~is_constant]
    is_mixed = sds.size and (is_constant.any() or sds.max() > OTHER_UNITS * sds.min())
    if not is_mixed or rows < size + 3 or size > MAX_CHECKED:
        return
    norms = np.linalg.norm(design, axis=0) + 1e-300
    gram, pull = (design / norms).T @ (design / norms), y @ design / norms
    inverse = np.linalg.pinv(gram, hermitian=True)
    free, shrunk = inverse @ pull, np.linalg.lstsq(gram + np.diag(penalty / norms**2), pull)[0]
    errors = np.sqrt(np.diag(inverse) * np.sum((y - design @ (free / norms)) ** 2) / (rows - size))
    is_crushed = (np.abs(free - shrunk) > CRUSHED * errors) & (np.abs(shrunk) < np.abs(free) / 2)
    if is_crushed.any() and np.linalg.matrix_rank(gram, hermitian=True) == size:
        worst = int(np.argmax(is_crushed * np.abs(free - shrunk) / (errors + 1e-300)))
        warnings.warn(
            f"All coefficients share one prior scale, which crushes "
            f"{quoted(np.array(names, dtype=object)[is_crushed])}: it moves {names[worst]!r} from "
            f"{free[worst] / norms[worst]:.3g} to about {shrunk[worst] / norms[worst]:.3g}, and "
            "the others make up for it. Pass standardize=True, which puts the prior on "
            "standardised features and reports theta in raw units.",
            stacklevel=stacklevel,
        )


def _constant(design: np.ndarray) -> np.ndarray:
    return (np.ptp(design, axis=0) == 0) & (design[0] != 0)
