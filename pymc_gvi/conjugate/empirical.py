"""Empirical Bayes: the hyperparameters under which the data are most probable."""

import warnings
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

from pymc_gvi.conjugate.linear import GaussianLinear
from pymc_gvi.conjugate.spectrum import Spectrum
from pymc_gvi.conjugate.tuned import Tuned, best_index
from pymc_gvi.errors import ConvergenceWarning, GVIError
from pymc_gvi.inputs import as_data

_AT_ZERO = {
    "sigma2": "the features can fit y exactly, and the error bars leave out all noise",
    "rho2": "y shows no dependence on X, and the coefficients are pinned to 0",
}


@dataclass(frozen=True, eq=False)
class EmpiricalBayes(Tuned):
    """The result of :func:`empirical_bayes`.

    Attributes
    ----------
    sigma2, rho2 : float
        The noise variance and the prior variance with the most evidence.
    posterior : GaussianLinear
        The posterior given those two.
    """

    _spectrum: Spectrum = field(repr=False)

    def evidence_surface(self, sigma2: ArrayLike, rho2: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the log evidence and its gradient at other hyperparameters.

        Parameters
        ----------
        sigma2, rho2 : float or array_like
            Positive variances, broadcast against each other.

        Returns
        -------
        log_evidence : ndarray
        gradient : ndarray
            The derivatives in ``sigma2`` and in ``rho2``, along the first axis.
        """
        for name, value in (("sigma2", sigma2), ("rho2", rho2)):
            if not np.all(np.isfinite(value) & np.greater(value, 0)):
                raise GVIError(f"{name} must hold finite numbers above 0, got {value!r}.")
        return self._spectrum.log_evidence(sigma2, rho2), self._spectrum.gradient(sigma2, rho2)


def empirical_bayes(X: ArrayLike, y: ArrayLike) -> EmpiricalBayes:
    r"""Choose ``sigma2`` and ``rho2`` to maximise the evidence (type-II maximum likelihood).

    .. math:: p(y \mid \sigma^2, \rho^2) = N(y \mid 0, \sigma^2 I + \rho^2 X X^\top)

    The evidence can have several peaks. All ratios of the two are scanned for the highest, which
    is then located as a root of the gradient.

    Parameters
    ----------
    X : array_like or DataFrame
        Features, with shape (rows, features). Their coefficients share the prior N(0, rho2).
    y : array_like
        One value per row.

    Returns
    -------
    EmpiricalBayes
        With ``sigma2``, ``rho2``, ``posterior``, ``mean``, ``cov``, ``log_evidence``,
        ``predict``, ``sample`` and ``evidence_surface``.

    Warns
    -----
    ConvergenceWarning
        If the evidence is highest as either variance goes to 0.
    """
    spectrum = Spectrum.of(*as_data(X, y, min_rows=2)[:2])
    sigma2, rho2, at_zero = maximize_evidence(spectrum)
    if at_zero:
        warnings.warn(
            f"The evidence is highest as {at_zero} goes to 0: {_AT_ZERO[at_zero]}. Use "
            "full_bayes, which averages over the hyperparameters.",
            ConvergenceWarning,
            stacklevel=2,
        )
    posterior = GaussianLinear(0.0, rho2, np.sqrt(sigma2)).update(X, y)
    return EmpiricalBayes(sigma2, rho2, posterior, spectrum)


def maximize_evidence(spectrum: Spectrum) -> tuple[float, float, str | None]:
    """Return the best sigma2 and rho2, and the name of either that lies on the boundary."""

    def slope(log_penalty: float) -> float:
        return spectrum.gradient(*spectrum.ridge_line(log_penalty))[1]

    grid = spectrum.log_penalties(step=0.1)
    index = best_index(spectrum.log_evidence(*spectrum.ridge_line(grid)))
    best, at_zero = grid[index], {0: "sigma2", len(grid) - 1: "rho2"}.get(index)
    if at_zero is None:
        best = optimize.brentq(slope, grid[index - 1], grid[index + 1])
    if spectrum.interpolates and spectrum.count > spectrum.rank:
        at_zero = "sigma2"
    sigma2, rho2 = spectrum.ridge_line(best)
    return float(sigma2), float(rho2), at_zero
