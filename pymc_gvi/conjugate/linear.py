"""The two conjugate priors of linear regression."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special, stats

from pymc_gvi.compat import ArviZData
from pymc_gvi.conjugate.draws import Seed, sample_to_arviz
from pymc_gvi.conjugate.summary import Summary
from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.inputs import (
    Columns,
    as_covariance,
    as_data,
    as_matrix,
    as_mean,
    check_dense,
    prior_columns,
)


class _Gaussian(NamedTuple):
    """A mean, and a covariance with a square root: ``cov = root @ root.T``."""

    mean: np.ndarray
    cov: np.ndarray
    root: np.ndarray


class _Solution(NamedTuple):
    theta: _Gaussian
    #: (y - X m)' C^-1 (y - X m), where C is the covariance of y under the prior.
    misfit: float
    #: The log of |prior covariance| / |posterior covariance|.
    log_contraction: float


@dataclass(frozen=True, eq=False)
class _State:
    """A prior and the rows seen, solved only on demand so that adding a row costs O(h^2)."""

    prior: _Gaussian
    noise: float
    seen: Summary

    @cached_property
    def solution(self) -> _Solution:
        if self.seen.count == 0:
            return _Solution(self.prior, 0.0, 0.0)
        data, width = self.seen.reduced, len(self.prior.mean)
        whiten = linalg.solve_triangular(self.prior.root, np.eye(width), lower=True)
        rows = np.vstack([data.rows / self.noise, whiten])
        targets = np.concatenate([data.targets / self.noise, whiten @ self.prior.mean])

        # With the heaviest rows first and pivoted columns, Householder QR is accurate in each
        # row, however much flatter or tighter than the likelihood the prior is.
        heavy_first = np.argsort(-np.abs(rows).max(axis=1), kind="stable")
        Q, R, pivots = linalg.qr(rows[heavy_first], pivoting=True)
        rotated, R, unpivot = Q.T @ targets[heavy_first], R[:width], np.argsort(pivots)
        mean = linalg.solve_triangular(R, rotated[:width])[unpivot]
        root = linalg.solve_triangular(R, np.eye(width))[unpivot]
        return _Solution(
            _Gaussian(mean, root @ root.T, root),
            misfit=rotated[width:] @ rotated[width:] + data.rss / self.noise**2,
            log_contraction=2 * np.log(np.abs(np.diag(R)) * np.diag(self.prior.root)).sum(),
        )


class _Conjugate(ABC):
    """What the two priors share: given the noise, the coefficients are Gaussian."""

    def __init__(self, mean: ArrayLike, cov: ArrayLike, cov_name: str, noise: float) -> None:
        self._columns = prior_columns(mean, cov, cov_name)
        like = self._columns or Columns(1)
        prior = _Gaussian(as_mean(mean, like), *as_covariance(cov_name, cov, like))
        self._state = _State(prior, noise, Summary.empty(like.size))

    @property
    def mean(self) -> np.ndarray:
        """The mean of the coefficients. A scalar prior stays scalar until it is updated."""
        return self._public(self._state.solution.theta.mean)

    @property
    def names(self) -> tuple[str, ...] | None:
        """The name of each coefficient, in the order of ``mean``, once their number is known."""
        return None if self._columns is None else self._columns.names

    def update(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Condition on a batch of rows, or on one row. The rows themselves are not kept.

        Parameters
        ----------
        X : array_like or DataFrame
            Features, with shape (rows, features). A data frame is matched by column name. A 1-D
            input is one row if y is a single value, and otherwise one column.
        y : array_like
            One value per row.

        Returns
        -------
        posterior
            An object of the same type, which is the prior for any later rows.
        """
        design, targets, columns = as_data(X, y, self._columns, min_rows=0)
        state = self._sized(columns)
        posterior = copy(self)
        posterior._columns = columns
        posterior._state = _State(state.prior, state.noise, state.seen.add(design, targets))
        return posterior

    def sample(self, draws: int = 1000, *, chains: int = 4, random_seed: Seed = None) -> ArviZData:
        """Make independent draws of ``theta``, and of ``sigma2`` where it is unknown.

        Parameters
        ----------
        draws, chains : int
            The draws in each chain, and the number of chains.
        random_seed : int or Generator, optional
            Makes the draws repeatable.

        Returns
        -------
        ArviZ data
            With a ``posterior`` group, in which ``theta`` has the dimension ``feature``.
        """
        if self._columns is None:
            raise GVIError(
                "Cannot sample: a scalar mean and covariance do not say how many coefficients "
                "there are. Pass mean as a vector, or update first."
            )
        return sample_to_arviz(self._draw, self._columns, draws, chains, random_seed)

    @abstractmethod
    def _draw(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]: ...

    def _deviations(self, rng: np.random.Generator, size: int) -> np.ndarray:
        root = self._state.solution.theta.root
        return rng.standard_normal((size, len(root))) @ root.T

    def _project(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of ``X @ theta``."""
        design, columns = as_matrix("X", X, self._columns)
        theta = self._sized(columns).solution.theta
        return design @ theta.mean, np.square(design @ theta.root).sum(axis=1)

    def _sized(self, columns: Columns) -> _State:
        """Return the state, with a scalar prior repeated for each of these columns."""
        if self._columns is not None:
            return self._state
        check_dense(columns.size)
        (mean, cov, root), eye = self._state.prior, np.eye(columns.size)
        prior = _Gaussian(mean.repeat(columns.size), cov * eye, root * eye)
        return _State(prior, self._state.noise, Summary.empty(columns.size))

    def _public(self, values: np.ndarray) -> np.ndarray:
        view = values.reshape(() if self._columns is None else values.shape)
        view.flags.writeable = False
        return view


class GaussianLinear(_Conjugate):
    r"""Gaussian coefficients with known noise: an immutable prior, or the posterior it becomes.

    .. math:: \theta \sim N(m, S), \qquad y \mid \theta \sim N(X \theta, \sigma^2 I)

    Parameters
    ----------
    mean : float or array_like
        m, for all coefficients or for each.
    cov : float or array_like
        S, as one variance for all coefficients, a variance for each, or a matrix.
    sigma : float
        The standard deviation of the noise.

    Examples
    --------
    >>> posterior = GaussianLinear(mean=0, cov=1, sigma=1).update([1, 1, 1], [3, 4, 5])
    >>> posterior.mean, posterior.cov
    (array([3.]), array([[0.25]]))
    """

    def __init__(self, mean: ArrayLike, cov: ArrayLike, sigma: float) -> None:
        check_number("sigma", sigma)
        super().__init__(mean, cov, "cov", float(sigma))

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the coefficients."""
        return self._public(self._state.solution.theta.cov)

    @property
    def sigma(self) -> float:
        """The standard deviation of the noise."""
        return self._state.noise

    @property
    def log_evidence(self) -> float:
        """The log density of all the y seen so far, under the original prior."""
        fit = self._state.solution
        log_det = self._state.seen.count * np.log(2 * np.pi * self.sigma**2) + fit.log_contraction
        return float(0.0 - (log_det + fit.misfit) / 2)

    def predict(self, X: ArrayLike) -> Any:
        """Return the distribution of a new y at each row of X, noise included.

        Parameters
        ----------
        X : array_like or DataFrame
            Features, as for ``update``.

        Returns
        -------
        frozen scipy.stats.norm
            Vectorised over the rows. These are marginals; for joint draws use ``sample``.
        """
        mean, variance = self._project(X)
        return stats.norm(mean, np.sqrt(self.sigma**2 + variance))

    def _draw(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        return {"theta": self.mean + self._deviations(rng, size)}

    def __repr__(self) -> str:
        return f"GaussianLinear(mean={self.mean!r}, cov={self.cov!r}, sigma={self.sigma!r})"


class NormalInverseGamma(_Conjugate):
    r"""Coefficients and noise both unknown: an immutable prior, or the posterior it becomes.

    .. math::

        \sigma^2 \sim \text{InvGamma}(a, b), \qquad
        \theta \mid \sigma^2 \sim N(m, \sigma^2 V), \qquad
        y \mid \theta, \sigma^2 \sim N(X \theta, \sigma^2 I)

    Parameters
    ----------
    mean : float or array_like
        m, for all coefficients or for each.
    unscaled_cov : float or array_like
        V, as one variance for all coefficients, a variance for each, or a matrix.
    a, b : float
        The shape and the scale of the noise variance's distribution.
    """

    def __init__(self, mean: ArrayLike, unscaled_cov: ArrayLike, a: float, b: float) -> None:
        check_number("a", a)
        check_number("b", b)
        super().__init__(mean, unscaled_cov, "unscaled_cov", 1.0)
        self._prior_a, self._prior_b = float(a), float(b)

    @property
    def unscaled_cov(self) -> np.ndarray:
        """The covariance of the coefficients given ``sigma2``, divided by ``sigma2``."""
        return self._public(self._state.solution.theta.cov)

    @property
    def a(self) -> float:
        """The shape of the noise variance's distribution."""
        return self._prior_a + self._state.seen.count / 2

    @property
    def b(self) -> float:
        """The scale of the noise variance's distribution."""
        return float(self._prior_b + self._state.solution.misfit / 2)

    @property
    def log_evidence(self) -> float:
        """The log density of all the y seen so far, under the original prior."""
        fit, half = self._state.solution, self._state.seen.count / 2
        if half == 0:
            return 0.0
        # betaln and log1p keep their digits where a is large, as differences of logs would not.
        return float(
            special.gammaln(half)
            - special.betaln(self._prior_a, half)
            - half * np.log(2 * np.pi * self._prior_b)
            - fit.log_contraction / 2
            - self.a * np.log1p(fit.misfit / (2 * self._prior_b))
        )

    def predict(self, X: ArrayLike) -> Any:
        """Return the distribution of a new y at each row of X, noise included.

        Parameters
        ----------
        X : array_like or DataFrame
            Features, as for ``update``.

        Returns
        -------
        frozen scipy.stats.t
            Vectorised over the rows. These are marginals; for joint draws use ``sample``.
        """
        mean, variance = self._project(X)
        return stats.t(2 * self.a, mean, np.sqrt(self.b / self.a * (1 + variance)))

    def _draw(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        sigma2 = self.b / rng.gamma(self.a, size=size)
        theta = self.mean + np.sqrt(sigma2)[:, None] * self._deviations(rng, size)
        return {"theta": theta, "sigma2": sigma2}

    def __repr__(self) -> str:
        return (
            f"NormalInverseGamma(mean={self.mean!r}, unscaled_cov={self.unscaled_cov!r}, "
            f"a={self.a!r}, b={self.b!r})"
        )
