"""Laplace's approximation of all but the hyperparameters, given those, with a sparse Hessian."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from pymc_gvi.families.base import Params
from pymc_gvi.families.sparse_density import BoundSparse
from pymc_gvi.graph.structure.sparsity import Curvature, HessianProbe
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.numerics.execute.triangular import factorise

#: Newton's method stops once it expects to gain less than this many nats, or after this many steps.
TOLERANCE, MAX_STEPS = 1e-3, 40
#: The shares of its diagonal that are added in turn to a Hessian that is not positive definite.
DAMPINGS = (0, *10.0 ** np.arange(-6, 3))
#: The lengths that are tried for a step, all in one batch.
LENGTHS = 0.5 ** np.array([0, 1, 2, 4, 7, 12])


class Factor:
    """A root of the covariance: the dense coordinates first, and the sites given them."""

    def __init__(self, curvature: Curvature, family: BoundSparse, damping: float) -> None:
        self._family, core, sizes = family, curvature.core, np.abs(curvature.sites.diagonal())
        self.is_valid = bool(np.isfinite(curvature.sites.data).all() and (damping or sizes.all()))
        if not self.is_valid:
            return
        extra = damping * sizes.clip(1e-3 * sizes.mean() + 1e-12) + 1e-13 * sizes
        self._lu = factorise(curvature.sites + sparse.diags_array(extra))
        self._pivots = self._lu.U.diagonal()
        self.is_valid = bool((self._pivots > 0).all())
        if not self.is_valid:
            return
        # The soft constraints add a matrix of low rank, which Woodbury's identity takes in.
        members = family.kinds == np.arange(len(curvature.uniform))[:, None]
        self._constraints = members * np.sqrt(curvature.uniform.clip(0))[:, None]
        self._solved = self._lu.solve(self._constraints.T).T
        self._capacity = np.eye(len(members)) + self._solved @ self._constraints.T
        #: How far each site moves with each dense coordinate.
        self.border = -self.solve_sites(curvature.border.T).T
        core = core + damping * np.diag(np.abs(np.diag(core))) + curvature.border.T @ self.border
        # Reversing a Cholesky factor of the precision gives a lower root of the covariance.
        reversed_root, failed = lapack.dpotrf(core[::-1, ::-1], lower=True)
        self.is_valid = not failed and np.isfinite(reversed_root).all()
        if self.is_valid:
            self.dense = np.tril(np.linalg.inv(reversed_root).T[::-1, ::-1])

    @property
    def log_spreads(self) -> np.ndarray:
        """The log sd of each coordinate given those that come before it."""
        return np.log(np.r_[np.diag(self.dense), self._pivots**-0.5])

    @property
    def log_volume(self) -> float:
        return self.log_spreads.sum() - np.linalg.slogdet(self._capacity)[1] / 2

    def entries(self, scaled_like: "Factor") -> np.ndarray:
        """Return the entries of the sites' Cholesky factor, with the diagonal of another's."""
        rows, columns = self._family.fill
        return sparse.csc_array(self._lu.L)[rows, columns] * np.sqrt(scaled_like._pivots)[columns]

    def params(self) -> Params:
        """Return the family's parameters for the sites' covariance."""
        values = self.entries(self)
        whitened = self._family.factor.apply(values, self._constraints, True, False)
        directions, lengths, _ = np.linalg.svd(whitened.T, full_matrices=False)
        sums = self._family.factor.apply(values, directions.T, False, False)
        shifts = self._family.factor.apply(values, directions.T, True, True)
        return {
            "factor": values,
            "constraints": np.array([sums.T, shifts.T]),
            "log_stretches": -np.log1p(lengths**2) / 2,
        }

    def columns(self, scaled_like: "Factor") -> np.ndarray:
        """Return the root's columns for the dense coordinates, with the diagonal of another's."""
        root = self.dense * np.diag(scaled_like.dense) / np.diag(self.dense)
        return np.vstack([root, self.border @ root])

    def solve_sites(self, rows: np.ndarray) -> np.ndarray:
        held_back = np.linalg.solve(self._capacity, self._solved @ rows.T).T @ self._solved
        return self._lu.solve(rows.T).T - held_back

    def solve(self, slope: np.ndarray) -> np.ndarray:
        """Multiply a gradient by the covariance."""
        dense, sites = np.split(slope, [len(self.dense)])
        dense = self.dense @ ((dense + sites @ self.border) @ self.dense)
        return np.r_[dense, self.solve_sites(sites[None])[0] + self.border @ dense]


@dataclass(frozen=True, eq=False)
class Mode:
    """The best running sums given the hyperparameters, and minus the log marginal of those."""

    point: np.ndarray
    value: float
    factor: Factor | None = None
    #: The sd of each coordinate given all the others.
    sds: np.ndarray | None = None


class Laplace:
    """Finds modes. Points are running sums, in the order of the model's coordinates."""

    def __init__(self, family: BoundSparse) -> None:
        self._family, self.free = family, np.r_[family.dense, family.sites]
        self._probe = HessianProbe(family.dense, family.sites, family.kinds, family.pairs)
        self._to_steps = family.to_steps if (family.before >= 0).any() else None

    def energies(self, target: Target, points: np.ndarray) -> np.ndarray:
        return target.energy(self.steps(points), gradient=False)[0]

    def slopes(self, target: Target, points: np.ndarray) -> np.ndarray:
        slopes = target.energy(self.steps(points), gradient="only")[1]
        return slopes if self._to_steps is None else slopes @ self._to_steps

    def mode(self, target: Target, point: np.ndarray, steps: np.ndarray | None) -> Mode:
        """Run Newton's method. Differences over ``steps`` of about an sd smooth over kinks."""
        sds = np.full(len(point), 1e-4) if steps is None else steps
        for _ in range(MAX_STEPS):
            with np.errstate(all="ignore"):
                widths = sds if steps is None else steps
                slope, curvature = self._probe(partial(self.slopes, target), point, widths)
                factors = (Factor(curvature, self._family, x) for x in DAMPINGS)
                factor = next((x for x in factors if x.is_valid), None)
            if factor is None or not np.isfinite(slope).all():
                return Mode(point, np.inf)
            sds = np.ones(len(point))
            diagonal = np.r_[np.diag(curvature.core), curvature.sites.diagonal()]
            sds[self.free] = (np.abs(diagonal) + 1e-12) ** -0.5
            sds = sds.clip(max=1 + np.abs(point))
            step = -factor.solve(slope[self.free])
            trials = np.tile(point, (1 + len(LENGTHS), 1))
            trials[1:, self.free] += LENGTHS[:, None] * step
            values = self.energies(target, trials)
            point = trials[best := int(values.argmin())]
            if best == 0 or -step @ slope[self.free] < 2 * TOLERANCE:
                break
        assert factor is not None
        return Mode(point, float(values[best] - factor.log_volume), factor, sds)

    def steps(self, points: np.ndarray) -> np.ndarray:
        if self._to_steps is None:
            return points
        return np.ascontiguousarray(points @ self._to_steps.T)
