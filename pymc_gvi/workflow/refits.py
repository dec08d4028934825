"""Fit again with one row more or less, on the graphs that a fit has built."""

from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.numerics.solvers.lbfgs import lbfgs

#: One row moves a posterior by a small part of an sd, so its refit is solved far more finely.
FINE_TOLERANCE = 1e-4
#: It is also done once ten steps move no mean by this share of its sd plus its shift so far.
AT_REST = 2e-3


class RowRefits:
    """Refits with one row more or less.

    All share their draws and the fit's weights, so that they differ by the row alone. Each method
    returns the draws of a refit, which pair up with ``thetas``.
    """

    def __init__(self, fit: Fit) -> None:
        self._problem, self._target = fit.problem, fit.target.on_samples({}).untethered()
        if self._problem.by_score:
            raise GVIError(
                "This fit has no gradient, and the score gradient is too noisy to show what one "
                "row does. Use a loss that has a gradient."
            )
        self._data, self._params = fit.but(target=self._target).data, fit.params
        pattern = self._problem.family.noise
        self._noise = pattern.noise(np.random.default_rng(0), max(2 * pattern.min_draws, 256))
        #: Whether every refit so far has converged.
        self.converged = True
        self._params = self._solve(self._target)
        self.thetas = self._problem.q.draw(self._params, self._noise)

    def without(self, name: str, row: int) -> np.ndarray:
        rows = self._data[name].rows
        return self._draws(self._data[name], row, -rows.filled(rows.one_draw)[row])

    def adding(self, name: str, row: int, value: float) -> np.ndarray:
        """Add a row that has the predictors of ``row`` and the response ``value``."""
        term = copy(self._data[name].term)
        term.data = term.data.copy()
        term.data[row if term.data.ndim else ()] = value
        centre = self._target.complete(self.thetas.mean(axis=0)[None])
        if not np.isfinite(term.pointwise(["logp"], centre, rows=np.array([row]))[0]).all():
            raise GVIError(
                f"{name!r} cannot take the value {value:g}, which has no density under its "
                "likelihood. Keep values inside the support."
            )
        return self._draws(replace(self._data[name], term=term), row, 1.0)

    def _draws(self, scored: Scored, row: int, times: float) -> np.ndarray:
        """Add one row's loss so many times."""
        extra = scored.on_sample(RowWeights(scored.rows.size, np.array([row]), np.ones(1), times))
        target = replace(self._target, data={**self._target.data, "one more row": extra})
        return self._problem.q.draw(self._solve(target), self._noise)

    def _solve(self, target: Target) -> dict[str, np.ndarray]:
        objective = self._problem.objective(target)
        evaluate = partial(objective.whitened, noise=self._noise)
        steps = lbfgs(evaluate, self._problem.q.move, self._params, FINE_TOLERANCE)
        first = last = self._problem.q.draw(self._params, self._noise).mean(axis=0)
        for step, (params, _, error) in enumerate(islice(steps, 500), start=1):  # noqa: B007
            # A family's parameters may slide along a ridge long after q has come to rest.
            if step % 10 == 0:
                thetas = self._problem.q.draw(params, self._noise)
                mean = thetas.mean(axis=0)
                if (abs(mean - last) < AT_REST * (thetas.std(axis=0) + abs(mean - first))).all():
                    return params
                last = mean
        self.converged &= bool(error < 100 * FINE_TOLERANCE)
        return params
