"""A fitted approximation, and its draws."""

import warnings
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from pymc.util import RandomState, get_random_generator

from pymc_gvi.compat import ArviZData, smooth_weights, to_arviz
from pymc_gvi.errors import ConvergenceWarning, GVIError, check_count
from pymc_gvi.inference import record, results
from pymc_gvi.inference.opvi import FormApproximation
from pymc_gvi.inference.problem import Problem
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.inference.state import State
from pymc_gvi.inference.verdict import MAX_PARETO_K, Verdict, importance_ratios

#: Proposals for each draw that importance resampling keeps.
OVERSAMPLING = 8


class GVIApproximation(FormApproximation):
    """The PyMC ``Approximation`` that GVI returns.

    ``mean``, ``std`` and ``cov`` are on the unconstrained scale, as in PyMC.
    """

    def __init__(self, problem: Problem, state: State, seed: int) -> None:
        self._verdict = Verdict(("The approximation has not been fitted. Call fit() first.",))
        self.hist = np.zeros(0)
        super().__init__(problem, state, seed)

    @property
    def converged(self) -> bool:
        """Whether the fit ended with no ``ConvergenceWarning``."""
        return self._verdict.converged

    @property
    def warnings(self) -> tuple[str, ...]:
        """The reasons not to trust the fit."""
        return self._verdict.warnings

    @property
    def pareto_k(self) -> float:
        """The Pareto k of q against the Gibbs posterior. It is NaN unless the divergence is KL."""
        return self._verdict.pareto_k

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each observed variable's loss."""
        return dict(self._state.target.weights)

    def sample(
        self,
        draws: int = 500,
        *,
        random_seed: RandomState = None,
        return_inferencedata: bool = True,
        chains: int = 1,
        var_names: Sequence[str] | None = None,
        log_likelihood: bool = False,
        resample: bool = False,
    ) -> ArviZData:
        """Draw from the approximation, with nothing to compile.

        The arguments are those of :func:`pymc_gvi.sample`. With ``return_inferencedata=False`` the
        result is PyMC's own ``MultiTrace``, by PyMC's slower route.
        """
        if not return_inferencedata:
            with self.model:
                return super().sample(draws, random_seed=random_seed, return_inferencedata=False)
        names = check_request(self._problem, draws, chains, var_names, log_likelihood, resample)
        self._collect()
        problem, state, graph = self._problem, self._state, self._problem.graph
        seed = self.rng.randint(2**30) if random_seed is None else random_seed
        rng, count = get_random_generator(seed, copy=False), draws * chains

        with fit_settings():
            resampled = self._resample(count, rng) if resample else None
            thetas = self._draw(count, rng) if resampled is None else resampled
            thetas = state.target.complete(thetas, rng)
            posterior = results.labelled(graph.model, graph.draws(names, thetas, rng), chains)
            posterior.attrs = record.attributes(problem, state, self._verdict)
            posterior.attrs["resampled"] = int(resampled is not None)
            groups = {"posterior": posterior} | results.row_groups(problem, state.target, thetas)
            if log_likelihood:
                groups |= results.pointwise_groups(graph, state.target, thetas, chains)
            groups["variational"] = record.write(problem, state, self._verdict, self.hist)
        return to_arviz(groups)

    def _suits(self, problem: Problem) -> bool:
        """Say whether the parameters, as they are, make a good start for ``problem``."""
        before = self._problem.loss, self._problem.temperature
        if problem.form.overfits and (problem.loss, problem.temperature) != before:
            return False  # on a long way its shape gets bent, so the pilot's Gaussian goes first
        ours, theirs = (
            ([(slot.value_name, slot.shape) for slot in x.graph.layout], x.form.name)
            for x in (self._problem, problem)
        )
        return ours == theirs and all(
            map(np.array_equal, astuple(self._problem.form), astuple(problem.form))
        )

    def _draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        width = len(self._problem.form.noise.order)
        thetas, batch = np.empty((count, self._problem.form.size)), 2**20 // (width + 1) + 1
        for part in np.split(thetas, range(batch, count, batch)):
            noise = rng.standard_normal((len(part), width))
            part[:] = self._problem.family.draw(self._state.params, noise)
        return thetas

    def _resample(self, count: int, rng: np.random.Generator) -> np.ndarray | None:
        proposals = max(OVERSAMPLING * count, 4000)
        thetas, log_ratios = importance_ratios(self._problem, self._state, proposals, rng)
        thetas, log_ratios = thetas[np.isfinite(log_ratios)], log_ratios[np.isfinite(log_ratios)]
        if log_ratios.std() < 1e-3:
            return thetas[:count]
        log_weights, pareto_k = smooth_weights(log_ratios)
        if not pareto_k <= MAX_PARETO_K:
            warnings.warn(
                f"The Pareto k is {float(pareto_k):.2f}, above {MAX_PARETO_K}, so resampling is "
                "not reliable and these are q's own draws. Try a richer family, or pm.sample.",
                ConvergenceWarning,
                stacklevel=3,
            )
            return None
        # Systematic resampling repeats a draw no more often than its weight demands.
        edges = np.cumsum(np.exp(log_weights))
        chosen = np.searchsorted(edges / edges[-1], (rng.random() + np.arange(count)) / count)
        return thetas[rng.permutation(chosen)]


def check_request(
    problem: Problem, draws: int, chains: int, var_names: Any, log_likelihood: bool, resample: bool
) -> list[str]:
    """Refuse draws that cannot be had, and return the names of the variables to store."""
    check_count("draws", draws)
    check_count("chains", chains)
    graph = problem.graph
    if resample and problem.blocks:
        raise GVIError(
            "resample=True targets the Gibbs posterior, which is the answer under KL only. "
            "Leave it out, or use divergence=KL()."
        )
    if problem.partitions:
        if log_likelihood:
            raise GVIError(
                "The rows of a Partitioned model stay on the workers, so log_likelihood is "
                "not stored. Call pm.compute_log_likelihood on a model of the rows you need."
            )
        # Deterministics may have an entry per row, and the client has only a few rows.
        var_names = var_names or []
    per_row = 2 * sum(x.data.size for x in graph.observations.values()) * log_likelihood
    return results.stored_names(graph, var_names, draws * chains, per_row)
