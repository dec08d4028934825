"""Full Bayes: average over the hyperparameters instead of choosing them."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import stats

from pymc_gvi.compat import ArviZData
from pymc_gvi.conjugate.draws import Seed, sample_to_arviz
from pymc_gvi.conjugate.hyperpriors import as_shape_and_scale, default_priors
from pymc_gvi.conjugate.mixture import NormalMixture
from pymc_gvi.conjugate.quadrature import Grid, HyperPosterior, Hyperprior
from pymc_gvi.conjugate.spectrum import Spectrum
from pymc_gvi.errors import ConvergenceWarning, GVIError
from pymc_gvi.inputs import Columns, as_data, as_matrix


class FullBayes:
    """The result of :func:`full_bayes`: a mixture of Gaussian posteriors, one per grid node."""

    def __init__(self, target: HyperPosterior, grid: Grid, columns: Columns) -> None:
        self._target, self._grid, self._columns = target, grid, columns
        self._spectrum = target.spectrum
        rows, cols = np.nonzero(target.matters(grid) & (grid.weights > 0))
        self._sigma2, self._rho2 = target.variances((grid.axes[0][rows], grid.axes[1][cols]))
        self._weights = grid.weights[rows, cols] / grid.weights[rows, cols].sum()

    @property
    def sigma2(self) -> float:
        """The posterior mean of the noise variance."""
        return float(self._weights @ self._sigma2) if self._target.moments[0] else np.inf

    @property
    def rho2(self) -> float:
        """The posterior mean of the coefficients' prior variance."""
        return float(self._weights @ self._rho2) if self._target.moments[1] else np.inf

    @property
    def sigma2_prior(self) -> Any:
        """The prior that ``sigma2`` was given, as a frozen SciPy distribution."""
        return self._target.priors[0].dist

    @property
    def rho2_prior(self) -> Any:
        """The prior that ``rho2`` was given, as a frozen SciPy distribution."""
        return self._target.priors[1].dist

    @property
    def weights(self) -> xr.DataArray:
        """The hyper-posterior's mass at each node, with dimensions ``sigma2`` and ``rho2``."""
        sigma2, rho2 = self._target.variances(self._grid.axes)
        return xr.DataArray(self._grid.weights, [("sigma2", sigma2), ("rho2", rho2)], name="weight")

    @property
    def log_evidence(self) -> float:
        """The log density of y, with the coefficients and both variances integrated out."""
        return self._grid.log_evidence

    @property
    def mean(self) -> np.ndarray:
        """The posterior mean of the coefficients."""
        means, _ = self._spectrum.shrink(self._sigma2 / self._rho2)
        return self._spectrum.basis @ (self._weights @ means)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coefficient, in the order of ``mean``."""
        return self._columns.names

    @property
    def cov(self) -> np.ndarray:
        """The posterior covariance of the coefficients."""
        means, variances = self._spectrum.shrink(self._sigma2 / self._rho2)
        offsets, basis = means - self._weights @ means, self._spectrum.basis
        between = (offsets.T * self._weights) @ offsets
        within = np.diag((self._weights * self._sigma2) @ variances)
        _, unseen = self._spectrum.split(np.eye(len(basis)))
        return basis @ (between + within) @ basis.T + (self._weights @ self._rho2) * unseen

    def predict(self, X: ArrayLike) -> Any:
        """Return the distribution of a new y at each row, mixed over the hyper-posterior.

        Parameters
        ----------
        X : array_like or DataFrame
            Features, with shape (rows, features). A data frame is matched by column name.

        Returns
        -------
        frozen SciPy distribution
            Vectorised over the rows, with ``logpdf``, ``interval``, ``mean`` and the rest.
        """
        design = as_matrix("X", X, self._columns)[0].copy()
        mixture = NormalMixture(self._weights, partial(self._components, design))
        return mixture(np.arange(len(design)))

    def sample(self, draws: int = 1000, *, chains: int = 4, random_seed: Seed = None) -> ArviZData:
        """Make independent draws of ``theta``, ``sigma2`` and ``rho2``.

        The arguments and the result are those of :meth:`GaussianLinear.sample`.
        """
        return sample_to_arviz(self._draw, self._columns, draws, chains, random_seed)

    def _components(self, design: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self._spectrum.predict(design[rows], self._sigma2 / self._rho2)
        return mean, np.sqrt(self._sigma2 * variance)

    def _draw(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        # Draws are spread evenly over a node's cell, which takes finer cells than integrals do.
        box = np.array([axis[[0, -1]] for axis in self._grid.axes])
        grid = self._target.evaluate(box, 4 * len(self._grid.axes[0]))
        weights = grid.weights
        cells = np.unravel_index(rng.choice(weights.size, size, p=weights.ravel()), weights.shape)
        points = box[:, :1] + grid.steps[:, None] * (cells + rng.uniform(-0.5, 0.5, (2, size)))
        sigma2, rho2 = self._target.variances((points[0], points[1]))

        mean, variance = self._spectrum.shrink(sigma2 / rho2)
        along, unseen = self._spectrum.split(rng.standard_normal((size, self._columns.size)))
        seen = (mean + np.sqrt(sigma2[:, None] * variance) * along) @ self._spectrum.basis.T
        return {"theta": seen + np.sqrt(rho2)[:, None] * unseen, "sigma2": sigma2, "rho2": rho2}

    def __repr__(self) -> str:
        return f"FullBayes(sigma2={self.sigma2!r}, rho2={self.rho2!r})"


def full_bayes(
    X: ArrayLike, y: ArrayLike, *, sigma2_prior: Any = None, rho2_prior: Any = None
) -> FullBayes:
    r"""Integrate over ``sigma2`` and ``rho2`` by quadrature, and over the coefficients exactly.

    .. math::

        p(\sigma^2, \rho^2 \mid y) \propto
        N(y \mid 0, \sigma^2 I + \rho^2 X X^\top) \, p(\sigma^2) \, p(\rho^2)

    This is the posterior of :func:`pymc_gvi.models.hierarchical_regression`.

    Parameters
    ----------
    X : array_like or DataFrame
        Features, with shape (rows, features). Their coefficients share the prior N(0, rho2).
    y : array_like
        One value per row.
    sigma2_prior, rho2_prior : (float, float) or frozen SciPy distribution, optional
        The shape and scale of an inverse-gamma, or any continuous distribution of positive
        values. The defaults are inverse-gammas scaled to the data, so that the answer does not
        depend on its units. Pass your own to compare models by their ``log_evidence``.

    Returns
    -------
    FullBayes
        With the posterior means ``sigma2``, ``rho2`` and ``mean``; ``cov``, ``log_evidence``,
        ``predict`` and ``sample``; the grid's ``weights``; and the two priors.

    Warns
    -----
    ConvergenceWarning
        If the quadrature did not converge, or either variance has too heavy a tail for a mean.
    """
    design, targets, columns = as_data(X, y)
    spectrum = Spectrum.of(design, targets)
    defaults = default_priors(spectrum, design, targets)
    priors = (
        _hyperprior("sigma2_prior", defaults["sigma2"] if sigma2_prior is None else sigma2_prior),
        _hyperprior("rho2_prior", defaults["rho2"] if rho2_prior is None else rho2_prior),
    )
    target = HyperPosterior(spectrum, priors)
    grid, converged = target.integrate()
    if not converged:
        warnings.warn(
            "The quadrature over sigma2 and rho2 did not converge, so the result may be "
            "inaccurate. Use smooth priors on the scale of the data, or sample "
            "models.hierarchical_regression.",
            ConvergenceWarning,
            stacklevel=2,
        )
    for name, moments in zip(("sigma2", "rho2"), target.moments, strict=True):
        if moments == 0:
            warnings.warn(
                f"The posterior of {name} has too heavy a tail for its mean to be found: it is "
                "reported as inf, and variances that depend on it are too small. Use quantiles, "
                f"or give {name}_prior a lighter tail.",
                ConvergenceWarning,
                stacklevel=2,
            )
    return FullBayes(target, grid, columns)


def _hyperprior(name: str, prior: Any) -> Hyperprior:
    if not isinstance(getattr(prior, "dist", None), stats.rv_continuous):
        a, b = as_shape_and_scale(name, prior, "a frozen continuous SciPy distribution")
        return Hyperprior(stats.invgamma(a, scale=b))
    low, high = prior.support()
    if np.ndim(low) or not low >= 0:
        raise GVIError(
            f"{name} must be a scalar distribution of positive values, but its support is "
            f"({low}, {high}). Use one such as scipy.stats.halfnorm(scale=1)."
        )
    return Hyperprior(prior)
