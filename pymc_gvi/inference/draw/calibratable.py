"""Which fits the sandwich holds for, and on which of their parameters and rows."""

from collections.abc import Mapping

import numpy as np
import pymc as pm

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.distributions import is_a, location_and_scale
from pymc_gvi.graph.structure.coupling import MANY, probe
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.numerics.execute.inspection import by_value

Clusters = Mapping[str, np.ndarray]
#: The fewest rows or clusters, in all and for each parameter, and the most parameters.
MIN_UNITS, UNITS_PER_PARAMETER, MAX_PARAMETERS = 10, 2, 1000
#: What to change in a model whose rows scatter too much, by its likelihood.
CURES = {
    **dict.fromkeys([pm.Bernoulli, pm.Categorical], "add the terms that the model lacks"),
    pm.Poisson: "use a negative binomial",
    pm.Binomial: "use a beta-binomial",
}


def obstacle(fit: Fit, clusters: Clusters | None = None) -> str | None:
    """Say why the sandwich cannot hold for this fit, if that is so."""
    problem = fit.problem
    if reason := problem.why_unchecked:
        return reason
    if fit.target.temperature != 1:
        return "another divergence than KL() sets the spread on purpose"
    if fit.target.states.size:
        return "the posterior of discrete variables is far from a Gaussian"
    if problem.partitions:
        return "the rows of a partitioned model are not in memory"
    if clusters and problem.without_gradient:
        return "clusters need a loss that has a gradient"
    if clusters and any(x.name in fit.graph.potentials for x in scored_data(fit)):
        return "the entries of a Potential that is data have no cluster labels"
    units, count = count_units(fit, clusters), len(global_columns(fit))
    if not 0 < count <= MAX_PARAMETERS:
        return f"it takes 1 to {MAX_PARAMETERS} global parameters, and the model has {count}"
    if units < (needed := max(MIN_UNITS, UNITS_PER_PARAMETER * count)):
        kind = "clusters" if clusters else "rows"
        return f"{count} parameters need {needed} {kind} or more, and there are {units}"
    return None


def check(fit: Fit, clusters: Clusters | None) -> None:
    if reason := obstacle(fit, clusters):
        raise GVIError(
            f"calibrate cannot hold here, because {reason}. Leave it out, and widen the "
            "likelihood instead, with a dispersion parameter or group effects."
        )


def global_columns(fit: Fit) -> np.ndarray:
    """Return the coordinates other than group effects and their scales."""
    problem, layout = fit.problem, fit.graph.layout
    left_out = set(problem.structure.group_scales)
    # Over all the rows, orthogonal columns would seem to share none.
    rng = np.random.default_rng(0)
    halves = [
        x.on_sample(x.rows.sample(np.clip(len(x.rows) // 2, 1, MAX_PARAMETERS), rng))
        for x in problem.plain.data.values()
    ]

    def slopes(thetas: np.ndarray) -> np.ndarray:
        return np.sum([x.total(thetas)[1] for x in halves], axis=0)

    for slot in (layout[name] for name in problem.structure.effects if layout[name].size > 1):
        # Coefficients with a learnt prior look like effects, but every row sees them all. So do
        # the steps of a running sum, of which there are as many as rows.
        is_few = problem.has_gradient and 2 * slot.size <= count_units(fit, None)
        if not (is_few and MANY in probe(slot, slopes, problem.nearby[0])[1][slot.columns]):
            left_out.add(slot.name)
    return layout.indices(x.name for x in layout.continuous if x.name not in left_out)


def scored_data(fit: Fit) -> list[Scored]:
    """Return all that is data. A Potential of one number has no scatter, and keeps its share."""
    potentials = fit.graph.potentials
    return [x for x in fit.data.values() if x.name not in potentials or np.prod(x.term.shape) > 1]


def count_units(fit: Fit, clusters: Clusters | None) -> int:
    if clusters:
        return 1 + max(int(x.max()) for x in clusters.values())
    return int(sum(x.rows.total * np.prod(x.term.shape[1:]) for x in scored_data(fit)))


def noise_scales(fit: Fit) -> np.ndarray:
    """Return the coordinates that set the scale of a likelihood, and not its location."""
    pairs = list(filter(None, map(location_and_scale, fit.graph.likelihoods)))
    alone = by_value([scale for _, scale in pairs]) - by_value([mean for mean, _ in pairs])
    return fit.graph.layout.indices(x.name for x in fit.graph.layout if x.input in alone)


def is_automatic(fit: Fit) -> bool:
    """Say whether the spread was left to us, and not set by a fixed weight."""
    names = fit.graph.observations
    return bool(names) and all(fit.data[name].loss.weight == "auto" for name in names)


def cure(fit: Fit) -> str:
    """Say what to change in a model whose rows scatter too much."""
    rvs = fit.graph.likelihoods
    cures = (x for family, x in CURES.items() if all(is_a(rv, family) for rv in rvs))
    return next(cures, "let the spread of the likelihood vary")
