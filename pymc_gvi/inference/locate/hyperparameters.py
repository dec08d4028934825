"""Find a Gaussian for the hyperparameters of a series or map, with the rest integrated out.

Steps on all coordinates at once would creep, since a thousand sites pin down their scale far more
tightly than the data do.
"""

from collections.abc import Generator
from copy import copy
from dataclasses import replace

import numpy as np

from pymc_gvi.families.base import LOG_2PI, Params, log_diagonal
from pymc_gvi.families.functions import FamilyFunctions
from pymc_gvi.families.sparse_density import DEGREE, BoundSparse
from pymc_gvi.inference.locate.laplace import Laplace, Mode
from pymc_gvi.inference.objective.target import Target

#: The step, in sds, and the change of a log sd, within which the hyperparameters are at rest.
TOLERANCE, MAX_STEPS = 0.25, 30
#: Under a bounded loss the marginal may be jagged, and this many steps that gain nothing end it.
PATIENCE = 5
#: The first sd of each hyperparameter, and the most that a step moves a log scale.
FIRST_SD, MAX_MOVE = 0.1, 1.5
#: A search whose sd has fallen to this has failed.
LEAST_SD = 1e-7
#: An sd at most doubles in a step.
MIN_CURVATURE = 0.25
#: The sds from the centre at which the dependence on each hyperparameter is measured.
KNOTS = np.array([-4.0, -2.7, -1.4, 1.4, 2.8])
EVEN = np.ones(1)


class HyperSearch:
    """Newton's method on the hyperparameters, from values one sd to each side of their mean."""

    def __init__(self, family: BoundSparse, params: Params) -> None:
        self._family, self._laplace = family, Laplace(family)
        self._centre = Mode(params["mean"][family.noise.places], np.inf)
        self._root = FIRST_SD * np.eye(len(family.hyper))
        #: How the mode moves with the hyperparameters, to start from.
        self._drift = np.zeros((len(family.hyper), family.size))

    @property
    def value(self) -> float:
        """Minus the log evidence, by Laplace's method."""
        constant = self._family.size * LOG_2PI / 2 - np.log(self._family.weights).sum()
        return self._centre.value - np.linalg.slogdet(self._root)[1] - constant

    @property
    def centre(self) -> np.ndarray:
        """The mode, in the model's coordinates."""
        return self._laplace.steps(self._centre.point[None])[0]

    def moved(self, target: Target, gaps: np.ndarray) -> "HyperSearch":
        """Return a search from the mode at which the hyperparameters have moved by ``gaps``."""
        other = copy(self)
        other._centre = self._mode(target, gaps)
        if gaps.any():
            other._root, other._drift = FIRST_SD * np.eye(len(gaps)), np.zeros_like(self._drift)
        return other

    def run(self, target: Target) -> Generator[float, None, bool]:
        """Yield the value after each step, and return whether the search came to rest."""
        self._centre = self._laplace.mode(target, self._centre.point, None)
        if self._centre.value == np.inf:
            return False
        values, is_jagged = [np.inf] * PATIENCE, any(x.redescends for x in target.losses.values())
        for _ in range(MAX_STEPS):
            change = self._step(target)
            if (np.linalg.svdvals(self._root) < LEAST_SD).any():
                # Where a scale has collapsed, the marginal is too jagged for any step to settle.
                self._root = FIRST_SD * np.eye(len(self._root))
                return False
            yield self.value
            values.append(self._centre.value)
            if change < TOLERANCE or (is_jagged and min(values[:-PATIENCE]) < min(values) + 0.5):
                break
        return change < TOLERANCE

    def params(self, target: Target, q: FamilyFunctions, noise: np.ndarray) -> Params:
        """Return the member of the family that matches the modes at and around the centre."""
        family, centre, free = self._family, self._centre, self._laplace.free
        factor, g = centre.factor, len(family.hyper)
        assert factor is not None
        columns, entries = factor.columns(factor), factor.entries(factor)
        means, spreads = np.zeros((len(free), DEGREE, g)), np.zeros((len(free), 4, g))
        borders = np.zeros((len(free), 2, g, len(family.dense)))
        slopes = np.zeros((g, len(entries)))
        for i, sd in enumerate(np.linalg.norm(self._root, axis=1)):
            gaps = KNOTS[:, None] * sd * np.eye(g)[i]
            # A scale that is so uncertain may be near zero, which the lowest knots have to see.
            gaps[:2] *= (1 + family.is_scale[i] * min(2 * sd, 1) ** 2) ** np.array([[1], [0.5]])
            modes = [x if x.factor else centre for x in (self._mode(target, gap) for gap in gaps)]
            factors = [x.factor or factor for x in modes]
            # An error in a mean counts in the units of the spread at that knot.
            weights = np.exp([np.mean(factor.log_spreads - x.log_spreads) for x in factors])
            powers, of_spread = (x[:, i::g] for x in family.features(gaps, np))
            moves = [(x.point - centre.point)[free] for x in modes]
            means[..., i] = _fitted(powers, moves, weights)
            growths = [x.log_spreads - factor.log_spreads for x in factors]
            spreads[..., i] = _fitted(of_spread, growths)
            changes = [(x.columns(factor) - columns).T for x in factors]
            borders[:, :, i] = _fitted(powers[:, :2], changes, weights).transpose(0, 2, 1)
            changes = [x.entries(factor) - entries for x in factors[2:4]]
            slopes[i] = _fitted(powers[2:4, :1], changes)[:, 0]
        params = factor.params() | {
            "mean": centre.point[family.noise.order],
            "hyper": log_diagonal(np.linalg.cholesky(self._root @ self._root.T)),
            "border": np.hstack([columns, borders.reshape(len(free), -1)]),
            "factor_slopes": slopes,
            "mean_curves": means.reshape(len(free), -1),
            "spread_curves": spreads.reshape(len(free), -1),
        }
        # Under a skewed likelihood the mean is not the mode, and many small gaps add up.
        noise = noise * (np.arange(family.size) >= g)
        for _ in range(2):
            energies, slopes = target.energy(q.draw(params, noise))
            slope = (slopes.mean(axis=0) @ family.to_steps)[free]
            moved = params | {"mean": params["mean"] - np.r_[np.zeros(g), factor.solve(slope)]}
            if not target.energy(q.draw(moved, noise), False)[0].mean() < energies.mean() - 0.01:
                break
            params = moved
        return params

    def _mode(self, target: Target, gap: np.ndarray) -> Mode:
        starts = self._centre.point + np.array([[0], [1]]) * (gap @ self._drift)
        starts[:, self._family.hyper] = self._centre.point[self._family.hyper] + gap
        start = starts[self._laplace.energies(target, starts).argmin()]
        return self._laplace.mode(target, start, self._centre.sds)

    def _step(self, target: Target) -> float:
        """Move and reshape the Gaussian, and return how much, in sds."""
        root, g = self._root, len(self._root)
        if not g:
            return 0.0
        self._centre = replace(self._mode(target, np.zeros(g)), sds=self._centre.sds)
        centre, (i, j) = self._centre, np.tril_indices(g, -1)
        rays = np.vstack([np.eye(g), (np.eye(g)[i] + np.eye(g)[j]) / np.sqrt(2)])
        ups, downs = ([self._mode(target, side * root @ ray) for ray in rays] for side in (1, -1))
        up, down = (np.array([x.value for x in modes]) - centre.value for modes in (ups, downs))
        if not np.isfinite(up + down).all():
            self._root = root / 3
            return np.inf
        drifts = [(a.point - b.point) / 2 for a, b in zip(ups[:g], downs, strict=False)]
        self._drift = np.linalg.solve(root.T, drifts)
        own, joint = np.split(up + down, [g])
        curvature = np.diag(own)
        curvature[i, j] = curvature[j, i] = joint - (own[i] + own[j]) / 2
        values, vectors = np.linalg.eigh(curvature)
        # A curvature near or below zero allows a long step, but only a gradual widening.
        step = -vectors @ ((up - down)[:g] / 2 @ vectors / np.abs(values).clip(MIN_CURVATURE / 4))
        log_change = -np.log(values.clip(MIN_CURVATURE)) / 2
        size = max(np.abs(step).max(), np.abs(log_change).max())
        step /= max(np.abs(root @ step * self._family.is_scale).max() / MAX_MOVE, 1)
        # Near the optimum, full steps on a skewed marginal would swing to and fro.
        share = 0.7 if size < 2 else 1.0
        for length in share * 0.3 ** np.arange(4):
            if (trial := self._mode(target, length * root @ step)).value < centre.value + 0.3:
                self._centre = trial
                break
        self._root = root @ vectors * np.exp(share * log_change)
        return float(size)


def _fitted(
    features: np.ndarray, values: list[np.ndarray], weights: np.ndarray = EVEN
) -> np.ndarray:
    """Fit arrays at the knots by least squares. The result's axes are theirs reversed, then one."""
    features = features * weights[:, None]
    sizes = np.abs(features).max(axis=0)
    return np.array(values).T * weights @ np.linalg.pinv(features / sizes, 1e-4).T / sizes
