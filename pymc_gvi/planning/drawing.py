"""Draw from a fit, and return the draws as ArviZ data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pymc as pm

from pymc_gvi.bambi_models import reported_names
from pymc_gvi.compat import ArviZData, as_bambi_reports, smooth_weights, to_arviz
from pymc_gvi.errors import GVIError, check_count
from pymc_gvi.fitting.fit import Fit
from pymc_gvi.objective.labels import labelled
from pymc_gvi.objective.runtime import fit_settings
from pymc_gvi.planning.plan import Checks, corrects_unasked
from pymc_gvi.planning.progress import progress_bar
from pymc_gvi.sampling import importance, sandwich
from pymc_gvi.sampling.calibration import calibrated, clusters_of
from pymc_gvi.sampling.check import Correction, correct
from pymc_gvi.sampling.importance import LEVEL, MAX_PARETO_K
from pymc_gvi.storage import record
from pymc_gvi.storage.groups import pointwise_groups, row_groups, stored_names
from pymc_gvi.verdict import Finding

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
    correct: bool | Literal["auto"] = False
    calibrate: Any = False
    include_transformed: bool = False

    def check(self, fit: Fit) -> list[str]:
        """Refuse draws that cannot be had, and return the names of the variables to store."""
        check_count("draws", self.draws)
        check_count("chains", self.chains)
        problem, graph, var_names = fit.problem, fit.graph, self.var_names
        if self.calibrate is not False:
            clusters_of(fit, self.calibrate)
        if self.correct is not True and self.correct is not False and self.correct != "auto":
            raise GVIError(f"correct must be 'auto', True or False, got {self.correct!r}.")
        if self.resample and self.correct is True:
            raise GVIError("resample=True and correct=True do the same job. Keep one of them.")
        if (self.resample or self.correct is True) and problem.blocks:
            argument = "resample" if self.resample else "correct"
            raise GVIError(
                f"{argument}=True targets the Gibbs posterior, which is the answer under KL only. "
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
        if graph.bambi:
            var_names = [*reported_names(graph.bambi), *np.ravel(var_names or []).tolist()]
        per_row = 2 * sum(x.data.size for x in graph.observations.values()) * self.log_likelihood
        return stored_names(graph, var_names, self.draws * self.chains, per_row)

    @property
    def checks(self) -> Checks:
        """When the plan of a fit for these draws should run chains."""
        if self.correct is True:
            return "later"
        return "auto" if self.correct and not self.resample else "always"


@fit_settings()
def draw(
    fit: Fit, request: Request, rng: np.random.Generator, progressbar: bool = False
) -> ArviZData:
    """Return the draws, corrected as requested. The caller gives the warnings that they record."""
    names, graph, chains = request.check(fit), fit.graph, request.chains
    is_calibrated = request.calibrate is not False
    # The sandwich needs the posterior's covariance, however few draws are wanted.
    each = max(request.draws, is_calibrated * -(-sandwich.DRAWS // chains))
    fit, own, correction, is_resampled = unlabelled(
        fit, replace(request, draws=each), rng, progressbar
    )
    kept = np.arange(len(own)) % each < request.draws if each > request.draws else slice(None)
    done: dict[str, str] = {}
    thetas, verdict = own, correction.verdict(fit)
    if is_calibrated and not fit.verdict.is_broken:
        thetas, done, more = calibrated(fit, own, request.calibrate)
        verdict = verdict.revised(more, verdict.about("spread"))
    thetas, is_corrected = thetas[kept], correction.thetas is not None
    arrays = graph.draws(names, thetas, rng)
    if request.include_transformed:
        arrays = {slot.value_name: slot.read(thetas) for slot in graph.layout} | arrays
    posterior = labelled(graph.labels, arrays, chains)
    posterior.attrs = record.attributes(fit, verdict) | done | correction.attributes
    posterior.attrs |= {"resampled": int(is_resampled), "corrected": int(is_corrected)}
    if graph.bambi:
        posterior = as_bambi_reports(graph.bambi, posterior)
    groups = {"posterior": posterior} | row_groups(fit.problem, fit.target, own)
    if is_corrected:
        stats = {name: x[kept] for name, x in correction.stats.items()}
        groups["sample_stats"] = labelled(pm.Model(model=None), stats, chains)
    if request.log_likelihood:
        groups |= pointwise_groups(graph, fit.target, thetas, request.chains)
    return to_arviz(groups | {"variational": record.write(fit)})


def unlabelled(
    fit: Fit, request: Request, rng: np.random.Generator, progressbar: bool = False
) -> tuple[Fit, np.ndarray, Correction, bool]:
    """Return the fit as the chains judged it, full flat draws, and how those were corrected.

    The last says whether they were resampled.
    """
    count, correction, resampled = request.draws * request.chains, Correction(), None
    if _needs_chains(fit, request):
        with progress_bar("Correcting", progressbar) as show:
            options = request.draws, request.chains, request.correct is True, rng
            fit, correction = correct(fit, *options, partial(show, "by short chains"))
    elif request.resample:
        resampled, correction = _resample(fit, count, rng)
    thetas = resampled if correction.thetas is None else correction.thetas
    thetas = fit.sample(count, rng) if thetas is None else thetas
    return fit, fit.target.complete(thetas, rng), correction, resampled is not None


def _needs_chains(fit: Fit, request: Request) -> bool:
    if not fit.problem.family.size or fit.verdict.is_broken:
        return False
    is_wanted = request.checks == "auto" and corrects_unasked(fit) and not fit.verdict.is_right
    return is_wanted or request.correct is True


def _resample(
    fit: Fit, count: int, rng: np.random.Generator
) -> tuple[np.ndarray | None, Correction]:
    shape = max(OVERSAMPLING * count, 4000), len(fit.problem.family.noise.order)
    thetas, log_ratios = importance.log_ratios(fit, rng.standard_normal(shape))
    thetas, log_ratios = thetas[np.isfinite(log_ratios)], log_ratios[np.isfinite(log_ratios)]
    if log_ratios.std() < LEVEL:
        return thetas[:count], Correction()
    log_weights, pareto_k = smooth_weights(log_ratios)
    if not pareto_k <= MAX_PARETO_K:
        refusal = Finding(
            "not_resampled",
            f"The Pareto k is {float(pareto_k):.2f}, above {MAX_PARETO_K}, so resampling is "
            "not reliable and these are q's own draws.",
            "Use correct=True instead.",
            size=float(pareto_k),
        )
        return None, Correction(findings=(refusal,))
    # Systematic resampling repeats a draw no more often than its weight demands.
    edges = np.cumsum(np.exp(log_weights))
    chosen = np.searchsorted(edges / edges[-1], (rng.random() + np.arange(count)) / count)
    return thetas[rng.permutation(chosen)], Correction()
