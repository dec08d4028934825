"""The marginal likelihood of a model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV
from pymc.util import RandomState
from pytensor.graph import ancestors
from scipy import special, stats

from pymc_gvi.compat import ArviZData, as_generator
from pymc_gvi.divergences.block import Factor
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import Prior
from pymc_gvi.inference.draw.bridge import log_mass
from pymc_gvi.inference.draw.chains import DRAWS, LIMIT, ShortChains, obstacle
from pymc_gvi.inference.draw.check import unmixed
from pymc_gvi.inference.draw.correction import explore
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.runtime import finish, fit_settings
from pymc_gvi.numerics.execute.inspection import is_op
from pymc_gvi.verdict import warn_of_each
from pymc_gvi.workflow.fitted import Fitted

#: The largest variance in the log of a prior's estimated mass.
MAX_MASS_VARIANCE = 0.003


@dataclass(frozen=True)
class Evidence:
    """The ``log`` of the marginal likelihood, and its standard error ``se``."""

    log: float
    se: float


def evidence(
    idata: ArviZData, model: pm.Model | None = None, *, random_seed: RandomState = 0, **choices: Any
) -> Evidence:
    """Estimate the log marginal likelihood, by bridge sampling in each mode.

    The difference between two models of the same data is their log Bayes factor. Unlike the
    posterior, it depends strongly on how wide the priors are.

    Parameters
    ----------
    idata
        A fit under the log loss, by any method.
    model
        The model that was fitted, which needs proper priors. By default, the model in context.
    random_seed
        For the chains that are run.
    **choices
        As in :func:`restore`.

    Warns
    -----
    ConvergenceWarning
        If those did not mix.
    """
    return evidence_of(Fitted(idata, model, **choices), random_seed)


def evidence_of(fitted: Fitted, random_seed: RandomState) -> Evidence:
    rng = as_generator(random_seed)
    if not fitted.is_bayes:
        attrs = fitted.posterior.attrs
        raise GVIError(
            f"This fit has the loss {attrs['loss']} and the divergence {attrs['divergence']}, and "
            "only LogLoss() with KL() or Doubt() has a marginal likelihood. Compare such fits by "
            "gvi.loo."
        )
    with fit_settings():
        (prior_mass, variance), runs = _log_prior_mass(fitted.fit, rng), list[ShortChains]()
        fit = fitted.finished(rng)
        if any(x.kind == "label_switching" for x in fit.verdict.findings):
            raise GVIError(
                "The posterior repeats itself with labels switched, and the evidence needs every "
                "copy. Order the components, with pm.distributions.transforms.ordered."
            )
        if reason := obstacle(fit):
            raise GVIError(f"The evidence is not estimated, since {reason}. Use gvi.loo.")
        if not fit.problem.family.size:
            return Evidence(-float(fit.target.energy(np.zeros((1, 0)), False)[0][0]), 0.0)
        runs.append(ShortChains(fit, DRAWS, 1, rng))
        runs[0].keep_in()
        fit = finish(explore(fit, runs, DRAWS, 1, rng))
        masses, errors = np.transpose([log_mass(x) for x in runs])
    warn_of_each([unmixed(fit, x) for x in runs if x.error > LIMIT][:1], stacklevel=3)
    total = float(special.logsumexp(masses) - prior_mass)
    variance += ((special.softmax(masses) * errors) ** 2).sum()
    return Evidence(total, float(np.sqrt(variance)))


def _log_prior_mass(fit: Fit, rng: np.random.Generator) -> tuple[float, float]:
    """Return it with its variance, or refuse. A prior that a transform cuts has less than 1."""
    graph, problem = fit.graph, fit.problem
    if potentials := [name for name, label in problem.labels.items() if label == "prior"]:
        raise GVIError(
            f"The Potential {quoted(potentials)} leaves the prior's total mass unknown, so there "
            "is no evidence. If it is a likelihood, fit with potentials="
            f"{dict.fromkeys(potentials, 'data')}."
        )
    priors = {x.name: Prior(graph, [x.name]) for x in graph.layout.continuous}
    cut = {name: x for name, x in priors.items() if not x.is_normalised}
    improper = [name for name in priors if _is_improper(graph, name)]
    if improper := improper + [name for name in cut if problem.structure.involves[name]]:
        raise _no_mass(improper)
    # A log density that the user wrote may lack its constant.
    written = (x for x in priors if is_op(graph.free[x], CustomDistRV))
    cut |= {name: priors[name] for name in written if not problem.structure.involves[name]}
    masses = [_log_mass(x, rng) for name, x in cut.items() if name not in problem.doubts]
    return sum(x for x, _ in masses), sum(x for _, x in masses)


def _is_improper(graph: ModelGraph, name: str) -> bool:
    """A series may also begin with a flat distribution."""
    others = [x for x in graph.model.basic_RVs if x.name != name]
    parts = set(ancestors([graph.free[name]], others)) - set(others)
    return any(is_op(x, (FlatRV, HalfFlatRV, pm.ICAR.rv_type)) for x in parts)


def _no_mass(names: list[str]) -> GVIError:
    return GVIError(
        f"The prior of {quoted(names)} does not integrate to a known number, so the model has no "
        "evidence. Give it a proper prior, with its default transform."
    )


def _log_mass(prior: Prior, rng: np.random.Generator, count: int = 40_000) -> tuple[float, float]:
    """Integrate a prior by importance sampling. Return the log of that, and its variance."""
    moments = Factor(prior).alone(1.0)
    if not np.isfinite(moments.cov).all():
        raise _no_mass(prior.names)
    shape = np.diag(moments.cov) if moments.cov.ndim == 1 else moments.cov
    proposal = stats.multivariate_t(prior.start + moments.mean, shape, df=4)
    draws = proposal.rvs(count, random_state=rng).reshape(count, -1)
    logs = -prior.energy(draws, gradient=False)[0] - proposal.logpdf(draws)
    # The weights under an improper prior have no mean, so a few of them carry all the sum.
    if not (variance := (special.softmax(logs) ** 2).sum() - 1 / count) < MAX_MASS_VARIANCE:
        raise _no_mass(prior.names)
    return special.logsumexp(logs, b=1 / count), variance
