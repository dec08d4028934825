"""Draw from a fit, and return the draws as ArviZ data."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_gvi.compat import ArviZData, smooth_weights, to_arviz
from pymc_gvi.errors import ConvergenceWarning, GVIError, check_count
from pymc_gvi.fitting.fit import Fit
from pymc_gvi.fitting.stages.judge import MAX_PARETO_K, importance_ratios
from pymc_gvi.objective.problem import Problem
from pymc_gvi.objective.runtime import fit_settings
from pymc_gvi.storage import record
from pymc_gvi.storage.groups import labelled, pointwise_groups, row_groups, stored_names

#: Proposals for each draw that importance resampling keeps.
OVERSAMPLING = 8


@dataclass(frozen=True)
class Request:
    """The draws that are wanted. :func:`~pymc_gvi.sample` documents the fields."""

    draws: int
    chains: int
    var_names: Sequence[str] | None = None
    log_likelihood: bool = False
    resample: bool = False

    def check(self, problem: Problem) -> list[str]:
        """Refuse draws that cannot be had, and return the names of the variables to store."""
        check_count("draws", self.draws)
        check_count("chains", self.chains)
        graph, var_names = problem.graph, self.var_names
        if self.resample and problem.blocks:
            raise GVIError(
                "resample=True targets the Gibbs posterior, which is the answer under KL only. "
                "Leave it out, or use divergence=KL()."
            )
        if problem.partitions:
            if self.log_likelihood:
                raise GVIError(
                    "The rows of a Partitioned model stay on the workers, so log_likelihood is "
                    "not stored. Call pm.compute_log_likelihood on a model of the rows you need."
                )
            # Deterministics may have an entry per row, and the client has only a few rows.
            var_names = var_names or []
        per_row = 2 * sum(x.data.size for x in graph.observations.values()) * self.log_likelihood
        return stored_names(graph, var_names, self.draws * self.chains, per_row)


@fit_settings()
def draw(fit: Fit, request: Request, rng: np.random.Generator) -> ArviZData:
    names, graph, count = request.check(fit.problem), fit.graph, request.draws * request.chains
    resampled = _resample(fit, count, rng) if request.resample else None
    thetas = fit.target.complete(fit.sample(count, rng) if resampled is None else resampled, rng)
    posterior = labelled(graph.model, graph.draws(names, thetas, rng), request.chains)
    posterior.attrs = record.attributes(fit) | {"resampled": int(resampled is not None)}
    groups = {"posterior": posterior} | row_groups(fit.problem, fit.target, thetas)
    if request.log_likelihood:
        groups |= pointwise_groups(graph, fit.target, thetas, request.chains)
    return to_arviz(groups | {"variational": record.write(fit)})


def _resample(fit: Fit, count: int, rng: np.random.Generator) -> np.ndarray | None:
    thetas, log_ratios = importance_ratios(fit, max(OVERSAMPLING * count, 4000), rng)
    thetas, log_ratios = thetas[np.isfinite(log_ratios)], log_ratios[np.isfinite(log_ratios)]
    if log_ratios.std() < 1e-3:
        return thetas[:count]
    log_weights, pareto_k = smooth_weights(log_ratios)
    if not pareto_k <= MAX_PARETO_K:
        warnings.warn(
            f"The Pareto k is {float(pareto_k):.2f}, above {MAX_PARETO_K}, so resampling is "
            "not reliable and these are q's own draws. Try a richer family, or pm.sample.",
            ConvergenceWarning,
            stacklevel=5,
        )
        return None
    # Systematic resampling repeats a draw no more often than its weight demands.
    edges = np.cumsum(np.exp(log_weights))
    chosen = np.searchsorted(edges / edges[-1], (rng.random() + np.arange(count)) / count)
    return thetas[rng.permutation(chosen)]
