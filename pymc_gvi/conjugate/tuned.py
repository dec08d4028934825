"""What cross-validation and empirical Bayes share: one best penalty, and the fit it gives."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_gvi.compat import ArviZData
from pymc_gvi.conjugate.draws import Seed
from pymc_gvi.conjugate.linear import GaussianLinear


def best_index(scores: np.ndarray) -> int:
    """Return the index of the highest log score, or an end that ties with it.

    Scores level off towards both ends, where rounding could pass for a peak.
    """
    end = 0 if scores[0] > scores[-1] else len(scores) - 1
    return end if scores[end] >= scores.max() - 1e-7 else int(scores.argmax())


@dataclass(frozen=True, eq=False)
class Tuned:
    """Point estimates of the hyperparameters, and the posterior given them."""

    sigma2: float
    rho2: float
    posterior: GaussianLinear = field(repr=False)

    @property
    def mean(self) -> np.ndarray:
        """The posterior mean of the coefficients."""
        return self.posterior.mean

    @property
    def names(self) -> tuple[str, ...] | None:
        """The name of each coefficient, in the order of ``mean``."""
        return self.posterior.names

    @property
    def cov(self) -> np.ndarray:
        """The posterior covariance of the coefficients."""
        return self.posterior.cov

    @property
    def log_evidence(self) -> float:
        """The log density of y, given ``sigma2`` and ``rho2``."""
        return self.posterior.log_evidence

    def predict(self, X: ArrayLike) -> Any:
        """Return the distribution of a new y at each row, as :meth:`GaussianLinear.predict`."""
        return self.posterior.predict(X)

    def sample(self, draws: int = 1000, *, chains: int = 4, random_seed: Seed = None) -> ArviZData:
        """Make independent draws of ``theta``, as :meth:`GaussianLinear.sample`."""
        return self.posterior.sample(draws, chains=chains, random_seed=random_seed)
