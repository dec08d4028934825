"""Maximum likelihood, the baseline that the Bayesian answers are compared with."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from pymc_gvi.conjugate.spectrum import Spectrum
from pymc_gvi.errors import ConvergenceWarning
from pymc_gvi.inputs import Columns, as_data, as_matrix


@dataclass(frozen=True, eq=False)
class MaximumLikelihood:
    """The result of :func:`maximum_likelihood`.

    Attributes
    ----------
    theta : ndarray
        The least-squares coefficients.
    sigma2 : float
        The mean squared residual, with no correction for the coefficients fitted.
    """

    theta: np.ndarray
    sigma2: float
    _columns: Columns = field(repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coefficient, in the order of ``theta``."""
        return self._columns.names

    def predict(self, X: ArrayLike) -> Any:
        """Return a frozen ``scipy.stats.norm`` for the rows of X, equally wide at every one."""
        mean = as_matrix("X", X, self._columns)[0] @ self.theta
        # SciPy answers NaN to everything, even the mean, at a scale of 0.
        return stats.norm(mean, np.sqrt(max(self.sigma2, np.finfo(float).tiny)))


def maximum_likelihood(X: ArrayLike, y: ArrayLike) -> MaximumLikelihood:
    """Fit by least squares, with no prior and no uncertainty about the coefficients.

    Parameters
    ----------
    X : array_like or DataFrame
        Features, with shape (rows, features).
    y : array_like
        One value per row.

    Returns
    -------
    MaximumLikelihood
        With ``theta``, ``sigma2`` and ``predict``.

    Warns
    -----
    ConvergenceWarning
        If y is fitted exactly, or if the columns are dependent. Of the many best coefficients,
        those of least norm are then returned.
    """
    design, targets, columns = as_data(X, y)
    spectrum = Spectrum.of(design, targets)
    faults = []
    if spectrum.rank < columns.size:
        faults.append(
            f"X has {columns.size} columns but rank {spectrum.rank}, so theta is only the shortest "
            "of many equally likely answers."
        )
    if spectrum.interpolates:
        faults.append("The features fit y exactly, so sigma2 is 0 and there are no error bars.")
    if faults:
        remedy = "Use fewer features, or a prior as in full_bayes."
        warnings.warn(" ".join([*faults, remedy]), ConvergenceWarning, stacklevel=2)
    theta = spectrum.basis @ (spectrum.rotated / spectrum.singular)
    return MaximumLikelihood(theta, float(spectrum.rss / spectrum.count), columns)
