"""Leave one row out by importance sampling, with the ratios of the loss that was used."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import RandomState
from scipy import special

from pymc_gvi.api.drawing import draw
from pymc_gvi.api.storage import record
from pymc_gvi.api.storage.groups import pointwise_groups
from pymc_gvi.api.storage.restoring import restore_fit
from pymc_gvi.compat import ArviZData, as_generator, from_arviz, smooth_weights
from pymc_gvi.conjugate.draws import EXACT
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.labels import labelled
from pymc_gvi.inference.draw.request import Request
from pymc_gvi.workflow.draws import posterior_of, stacked
from pymc_gvi.workflow.forward import Forward
from pymc_gvi.workflow.new_data import NewData
from pymc_gvi.workflow.same_model import changed_data, spare_variables

MIN_DRAWS = 100
#: Independent draws show at least this share of effective ones, whatever the noise in it.
INDEPENDENT = 0.85


@dataclass(frozen=True)
class Pointwise:
    """Draws, each row's log likelihood, and losses that, times a factor, take it out."""

    posterior: xr.Dataset
    log_likelihood: xr.Dataset
    losses: xr.Dataset
    factors: dict[str, float]

    @property
    def count(self) -> int:
        return self.posterior.sizes["chain"] * self.posterior.sizes["draw"]

    @property
    def good_k(self) -> float:
        """The Pareto k up to which this many draws suffice (Vehtari et al., 2024)."""
        return min(1 - 1 / np.log10(self.count), 0.7)

    @cached_property
    def r_eff(self) -> float:
        """The share of the draws that count as independent, which sets the tail that is fitted."""
        if self.posterior.attrs.get("corrected") == 0 or self.posterior.sizes["draw"] < MIN_DRAWS:
            return 1.0
        sizes = az.ess(self.posterior.astype(float), method="mean").data_vars.values()
        share = float(np.nanmean(np.concatenate([np.ravel(x) for x in sizes]))) / self.count
        return share if share < INDEPENDENT else 1.0

    def log_weights(self, name: str) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield blocks of rows, their smoothed log weights by draw, and each one's Pareto k."""
        losses = stacked(self.losses[name]).reshape(self.count, -1).T
        size = 2**19 // self.count + 1
        for block in (slice(i, i + size) for i in range(0, len(losses), size)):
            yield block, *self._smoothed(name, losses[block] * self.factors[name])

    def _smoothed(self, name: str, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not np.isfinite(ratios).all():
            raise GVIError(
                f"The log likelihood or loss of {name!r} is not finite at some draws. Give the "
                "variables transforms or priors that keep them in range."
            )
        log_weights, pareto_k = special.log_softmax(ratios, axis=1), np.zeros(len(ratios))
        # A row that the loss ignores has level ratios, with no tail to fit.
        has_tail = ratios.max(axis=1) - np.quantile(ratios, 0.8, axis=1) > 0.02
        if has_tail.any():
            log_weights[has_tail], pareto_k[has_tail] = smooth_weights(ratios[has_tail], self.r_eff)
        return log_weights, pareto_k


def saved_fit(idata: ArviZData) -> record.Record | None:
    """Return the record of a fit by GVI, or None for a fit by any other method."""
    is_ours = posterior_of(idata).attrs.get("inference_library") == "pymc_gvi"
    return record.read(idata) if is_ours or "variational" in from_arviz(idata) else None


def has_ratios(idata: ArviZData) -> bool:
    """Say whether the fit is a posterior that factorises over the rows, as it does under KL."""
    saved = saved_fit(idata)
    return saved is None or saved.settings["is_kl"]


def obstacle(idata: ArviZData, model: pm.Model | None) -> str | None:
    """Say why no row can be left out of this fit, if that is so."""
    groups, saved = from_arviz(idata), saved_fit(idata)
    if has_ratios(idata) and _is_stored(groups, saved):
        return None
    if model is None and not has_ratios(idata):
        return (
            "Importance ratios hold under KL only, and this fit used another divergence. Pass "
            "model=, so that it can be fitted again without the rows."
        )
    if model is None and "calibrated" in groups["posterior"].attrs:
        return "Rows cannot be left out of calibrated draws. Pass model=, to score the fit itself."
    if model is None:
        how = "pm.compute_log_likelihood" if saved is None else "gvi.sample(log_likelihood=True)"
        return f"This fit does not hold the loss of each row. Pass model=, or use {how}."
    if spare := spare_variables(idata, model) if saved is None else []:
        return (
            f"This fit has {quoted(spare)}, which the model lacks. Pass the model that was fitted, "
            "or drop from the posterior what was added to it afterwards."
        )
    if posterior_of(idata).attrs.get("inference_library") == EXACT:
        return None  # These keep no rows to check.
    observed = groups.get("observed_data", ())
    if lacking := [rv.name for rv in model.observed_RVs if rv.name not in observed]:
        return (
            f"The observed_data of this fit lack {quoted(lacking)}. Pass the model that was "
            "fitted, or call pm.compute_log_likelihood if the sampler stores no data. Draws from a "
            "gibbs_model cannot be scored: score the fit by GVI instead."
        )
    if changed := changed_data(idata, model):
        return (
            f"The model's {quoted(changed)} is not what this fit saw. Pass the model that was "
            "fitted, with its data: after pm.set_data, set them back."
        )
    return None


def pointwise(idata: ArviZData, model: pm.Model | None, random_seed: RandomState) -> Pointwise:
    """Read the ratios from a fit under KL, computing from the model what was not stored."""
    groups, saved, posterior = from_arviz(idata), saved_fit(idata), posterior_of(idata)
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    if chains * draws < MIN_DRAWS:
        raise GVIError(
            f"The fit has {chains * draws} draws, too few for importance sampling. Draw at least "
            f"{MIN_DRAWS}, and preferably some thousands."
        )
    if not _is_stored(groups, saved):
        if saved is None:
            found = Forward(model, posterior, NewData(model, {}, {})).log_likelihood()
            groups["log_likelihood"] = labelled(model, found, chains)
        elif posterior.attrs.get("corrected") and "calibrated" not in posterior.attrs:
            fit = restore_fit(idata, model)
            thetas = fit.graph.unconstrained({x: stacked(posterior[x]) for x in fit.graph.free})
            groups |= pointwise_groups(fit.graph, fit.target, thetas, chains)
        else:
            derived = [x.name for x in pm.modelcontext(model).deterministics]
            names = [name for name in derived if name in posterior]
            flags = (bool(posterior.attrs.get(x)) for x in ("resampled", "corrected"))
            request = Request(draws, chains, names, True, *flags)
            rng = as_generator(random_seed)
            groups = from_arviz(draw(restore_fit(idata, model), request, rng))
    logps = groups["log_likelihood"]
    has_loss = saved is not None and not saved.is_log_loss
    weights = saved.settings["weights"] if saved else dict.fromkeys(logps, 1.0)
    temperature = saved.settings["kl_weight"] if saved else 1.0
    factors = {str(x): weights[x] / temperature * (1 if has_loss else -1) for x in logps}
    return Pointwise(groups["posterior"], logps, groups["loss"] if has_loss else logps, factors)


def _is_stored(groups: dict[str, xr.Dataset], saved: record.Record | None) -> bool:
    has_loss = saved is None or saved.is_log_loss or "loss" in groups
    # Calibrated draws are not from the posterior that the ratios belong to.
    is_posterior = "calibrated" not in groups["posterior"].attrs
    return has_loss and is_posterior and bool(groups.get("log_likelihood"))
