"""What the solvers need of a family, once it is bound to a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.graph.layout import Layout
from pymc_gvi.graph.structure.roles import Structure
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern

Params = dict[str, np.ndarray]
Symbols = Mapping[str, Variable]

LOG_2PI = float(np.log(2 * np.pi))
#: Up to this many coordinates, a dense covariance is cheap enough to fit without being asked.
CHEAP_DENSE = 400


@dataclass(frozen=True)
class Context:
    """What a family may know of the problem.

    Attributes
    ----------
    gaussian
        The variables whose marginal has to be Gaussian, because a divergence is taken on it.
    is_truncated
        Whether a likelihood is truncated, which trades its location against its scale on a curve.
    gradient
        The gradient of the log posterior at a stack of draws, and ``theta`` a draw to try it near.
    prior_gradient
        The same for the prior alone.
    sums
        Finds the variables that are summed up into series.
    can_integrate
        Whether the objective is KL's, has a gradient, and is left to the deterministic solver.
    """

    layout: Layout
    structure: Structure
    gaussian: tuple[str, ...]
    is_truncated: bool
    gradient: Callable[[np.ndarray], np.ndarray]
    theta: np.ndarray
    prior_gradient: Callable[[np.ndarray], np.ndarray]
    sums: Callable[[], tuple[np.ndarray, np.ndarray]]
    can_integrate: bool


class BoundFamily(ABC):
    """A family for one model: pure functions from parameters to graphs.

    Subclasses are frozen dataclasses whose fields are numbers or arrays, and are saved.
    Parameters are unconstrained arrays, so that any optimiser can move them.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    #: Whether q's coordinates are independent.
    is_diagonal: ClassVar[bool] = False
    #: Whether it can overfit fixed noise even when that has exact second moments.
    overfits: ClassVar[bool] = False
    size: int

    @property
    @abstractmethod
    def noise(self) -> Pattern:
        """The layout of the standard Normal noise that :meth:`draw` takes."""

    @property
    def pilot(self) -> Pattern:
        """The correlations of the Gaussian that is fitted first, as a start."""
        is_cheap = self.size <= CHEAP_DENSE
        return Pattern.dense(self.size) if is_cheap else Pattern.diagonal(self.size)

    @property
    def pilot_scales(self) -> np.ndarray:
        """For each coordinate, the log scale that the pilot may centre it by, or -1."""
        return np.full(self.size, -1)

    @property
    def cost(self) -> int:
        """The number of elements computed for one draw."""
        return 30 * self.size

    @property
    def local_size(self) -> int:
        """The number of coordinates in groups that are independent given the rest."""
        return 0

    @property
    def driver_columns(self) -> np.ndarray:
        """The coordinates that the groups' locations and spreads depend on."""
        return np.zeros(0, dtype=int)

    @abstractmethod
    def from_gaussian(self, q: Gaussian) -> Params:
        """Return the member that is nearest to a Gaussian with the pilot's pattern."""

    def example(self) -> Params:
        """Return any member, for the shapes of the parameters."""
        return self.from_gaussian(Gaussian.independent(self.pilot, np.zeros(self.size), 1.0))

    @abstractmethod
    def draw(self, params: Symbols, noise: Variable) -> Variable:
        """Map rows of noise to draws."""

    @abstractmethod
    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        """Return the log density of any draws."""

    def own_logq(self, params: Symbols, noise: Variable) -> Variable:
        """Return the log density of the draws from this noise, which may need no inverse."""
        return self.logq(params, self.draw(params, noise))

    def entropy(self, params: Symbols, noise: Variable) -> Variable:
        """Return the entropy, or an estimate of it from the noise."""
        return -self.own_logq(params, noise).mean()

    def move(self, params: Symbols, step: Symbols) -> Symbols | None:
        """Take a step, shaped like the parameters, in which a unit is about one standard error.

        That is, the Fisher information with respect to the step should be near the identity.
        With None, steps are scaled by an estimate of that information.
        """
        return None

    def marginal(self, params: Symbols, index: np.ndarray) -> tuple[Variable, Variable]:
        """Return the mean and covariance of coordinates that are linear in the noise.

        If the family is diagonal, the covariance is a vector of variances.
        """
        width = len(self.noise.order)
        corners = self.draw(params, pt.constant(np.eye(width + 1, width, -1)))[:, index]
        columns = corners[1:] - corners[0]
        cov = (columns**2).sum(axis=0) if self.is_diagonal else pt.dot(columns.T, columns)
        return corners[0], cov

    def moments(self, params: Symbols) -> tuple[Variable, Variable, Variable]:
        """Return the mean, the standard deviations and the covariance."""
        mean, cov = self.marginal(params, np.arange(self.size))
        if self.is_diagonal:
            return mean, pt.sqrt(cov), pt.diag(cov)
        return mean, pt.sqrt(pt.diagonal(cov)), cov

    def sampled_moments(self, params: Symbols) -> tuple[Variable, Variable, Variable]:
        """Estimate :meth:`moments` from fixed draws, for a family that is not Gaussian."""
        noise = self.noise.noise(np.random.default_rng(0), 1024)
        draws = self.draw(params, pt.constant(noise))
        centred = draws - draws.mean(axis=0)
        return draws.mean(axis=0), draws.std(axis=0), pt.dot(centred.T, centred) / len(noise)


def triangle(raw: Variable, size: int) -> Variable:
    """Read a Cholesky factor from a matrix that holds the log of its diagonal."""
    eye = np.eye(size)
    return raw * np.tri(size, k=-1) + pt.exp(raw * eye) * eye


def raw_triangle(factor: Variable, size: int) -> Variable:
    """Invert :func:`triangle`."""
    eye = np.eye(size)
    return factor * np.tri(size, k=-1) + pt.log(factor * eye + (1 - eye))


def step_triangle(step: Variable, size: int) -> Variable:
    """Return the factor by which a whitened step multiplies a Cholesky factor."""
    return triangle(step * (1 - np.eye(size) * (1 - 0.5**0.5)), size)


def log_diagonal(factor: np.ndarray) -> np.ndarray:
    """Return the numbers that :func:`triangle` reads as ``factor``."""
    return np.log(factor, out=np.tril(factor), where=np.eye(factor.shape[-1], dtype=bool))


def solve_lower(factor: Variable, x: Variable) -> Variable:
    return pt.linalg.solve_triangular(factor, x, lower=True, b_ndim=2)
