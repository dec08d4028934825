"""A fit and its draws as ArviZ data."""

import json

import numpy as np
import pymc as pm
from scipy import special

from pymc_gvi.api.bambi_models import reported_names
from pymc_gvi.api.storage import record
from pymc_gvi.api.storage.findings import attributes
from pymc_gvi.api.storage.groups import pointwise_groups, row_groups, stored_names
from pymc_gvi.compat import ArviZData, as_bambi_reports, to_arviz
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.labels import entry_labels, labelled
from pymc_gvi.inference.fit import Fit


def names_to_store(fit: Fit) -> list[str]:
    graph, request, var_names = fit.graph, fit.request, fit.request.var_names
    if fit.problem.partitions:
        if request.log_likelihood:
            raise GVIError(
                "The rows of a Partitioned model stay on the workers, so log_likelihood is "
                "not stored. Call pm.compute_log_likelihood on a model of the rows you need."
            )
        # Deterministics may have an entry per row, and the client has only a few rows.
        var_names = var_names or []
    if graph.bambi:
        var_names = [*reported_names(graph.bambi), *np.ravel(var_names or []).tolist()]
    per_row = 2 * sum(x.data.size for x in graph.observations.values()) * request.log_likelihood
    return stored_names(graph, var_names, request.draws * request.chains, per_row)


def as_arviz(fit: Fit, rng: np.random.Generator, seconds: float) -> ArviZData:
    graph, draws, request, chains = fit.graph, fit.draws, fit.request, fit.request.chains
    assert draws is not None
    is_kept = np.arange(len(draws.thetas)) % (len(draws.thetas) // chains) < request.draws
    kept = slice(None) if is_kept.all() else is_kept
    thetas = (draws.thetas if draws.calibrated is None else draws.calibrated)[kept]
    arrays = graph.draws(names_to_store(fit), thetas, rng)
    if request.include_transformed:
        arrays = {slot.value_name: slot.read(thetas) for slot in graph.layout} | arrays
    posterior = labelled(graph.labels, arrays, chains)
    posterior.attrs = attributes(fit, fit.verdict_on_draws)
    posterior.attrs |= {"resampled": 0, "corrected": 0, "sampling_time": seconds} | draws.attributes
    if fit.problem.doubts:
        posterior.attrs["chance_wrong"] = json.dumps(_chances_wrong(fit, draws.thetas))
    if graph.bambi:
        posterior = as_bambi_reports(graph.bambi, posterior)
    groups = {"posterior": posterior} | row_groups(fit.problem, fit.target, draws.thetas)
    stats = {"diverging": np.zeros(len(thetas), bool)}
    stats |= {name: x[kept] for name, x in draws.stats.items()}
    groups["sample_stats"] = labelled(pm.Model(model=None), stats, chains)
    groups["sample_stats"].attrs["sampling_time"] = seconds
    if request.log_likelihood:
        scored = draws.thetas[kept] if request.may_calibrate else thetas
        groups |= pointwise_groups(graph, fit.target, scored, chains)
    return to_arviz(groups | {"variational": record.write(fit)})


def _chances_wrong(fit: Fit, thetas: np.ndarray) -> dict[str, float]:
    """Return the posterior probability that each doubted prior is wrong, by label."""
    graph, chances = fit.graph, dict[str, float]()
    for name, (right, wide) in fit.problem.doubts.items():
        (odds,) = graph.evaluate([wide - right], thetas[:, : graph.layout.size])
        found = labelled(graph.labels, {name: special.expit(odds).mean(axis=0)})[name]
        entries = zip(entry_labels(found), found.to_numpy().flat, odds[0].flat, strict=True)
        chances |= {label: float(x) for label, x, first in entries if first > -np.inf}
    return chances
