"""Leave one row out by importance sampling, with the ratios of the loss that was used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import arviz as az
import numpy as np
import xarray as xr
from pymc.util import RandomState

from pymc_gvi.api.drawing import draw
from pymc_gvi.compat import as_generator, smooth_weights
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.labels import labelled
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.fit import Fit
from pymc_gvi.workflow.draws import Names, few_entries, select, stacked, template
from pymc_gvi.workflow.fitted import Fitted

MIN_DRAWS = 100
#: Independent draws show at least this share of effective ones, whatever the noise in it.
INDEPENDENT = 0.85
#: The log likelihoods that are held at a time.
BLOCK = 2**19
#: Over this many rows, a row's weights are left as they are if none is this far above their mean,
#: as a log. Each row then moves the posterior so little that this many draws serve.
MANY_ROWS, EVEN, ENOUGH_DRAWS = 2000, 0.7, 1000


class LeftOut(NamedTuple):
    """Some entries, each with its log likelihood and its weight without it at every draw."""

    logps: np.ndarray
    log_weights: np.ndarray
    pareto_k: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """Each entry's log predictive density without it and with it, and its Pareto k."""
        held, seen = _log_sums(self.logps + self.log_weights), _log_sums(self.logps)
        return np.array([held, seen - np.log(self.logps.shape[1]), self.pareto_k])


@dataclass(frozen=True)
class Pointwise:
    """One observed variable at ``count`` draws.

    Attributes
    ----------
    read
        Returns the log likelihoods and the weighted losses of some rows.
    like
        An array with the shape and the labels of the log likelihood at one draw.
    r_eff
        The share of the draws that count as independent, which sets the tail that is fitted.
    """

    read: Callable[[np.ndarray], Sequence[np.ndarray]]
    rows: RowWeights
    like: xr.DataArray
    count: int
    r_eff: float = 1.0

    @classmethod
    def of(cls, fit: Fit, name: str, thetas: np.ndarray) -> "Pointwise":
        scored = fit.data[name]

        def read(index: np.ndarray) -> Sequence[np.ndarray]:
            logps, losses = scored.pointwise(["logp", "loss"], thetas, index)
            return logps, losses * scored.weight / fit.target.temperature

        like = labelled(fit.graph.labels, {name: np.zeros(scored.term.shape or 1)})[name]
        return cls(read, scored.offered, like, len(thetas))

    @property
    def good_k(self) -> float:
        """The Pareto k up to which this many draws suffice (Vehtari et al., 2024)."""
        return min(1 - 1 / np.log10(self.count), 0.7)

    def measured(self, measure: Callable[[LeftOut], np.ndarray]) -> list[xr.DataArray]:
        """Return some numbers for each entry, in blocks. A row that does not count gets NaN."""
        rows, shape = self.rows, self.like.shape[1:]
        blocks = min(self.like.size * self.count // BLOCK + 1, len(rows))
        places = np.array_split(np.arange(len(rows)), blocks)
        found = np.hstack([measure(self._left_out(x)) for x in places])
        return [self.like.copy(data=rows.filled(x.reshape(-1, *shape), np.nan)) for x in found]

    def _left_out(self, places: np.ndarray) -> LeftOut:
        logps, losses = self.read(self.rows.index[places])
        ratios = losses * self.rows.one_draw[places].reshape(-1, *[1] * (losses.ndim - 2))
        logps, ratios = (x.reshape(self.count, -1).T for x in (logps, ratios))
        if not np.isfinite(ratios).all():
            raise GVIError(
                f"The log likelihood or loss of {self.like.name!r} is not finite at some draws. "
                "Give the variables transforms or priors that keep them in range."
            )
        log_weights, pareto_k = ratios - _log_sums(ratios)[:, None], np.zeros(len(ratios))
        # A row that the loss ignores has level ratios, with no tail to fit. Among many rows, nearly
        # all have weights too even to need smoothing, which is slow.
        least = EVEN if self.like.size > MANY_ROWS else 0
        has_tail = log_weights.max(axis=1) + np.log(self.count) > least
        has_tail[has_tail] = np.ptp(np.quantile(ratios[has_tail], [0.8, 1], axis=1), axis=0) > 0.02
        if has_tail.any():
            log_weights[has_tail], pareto_k[has_tail] = smooth_weights(ratios[has_tail], self.r_eff)
        return LeftOut(logps, log_weights, pareto_k)


def _log_sums(logs: np.ndarray) -> np.ndarray:
    """SciPy's ``logsumexp`` takes several times as long."""
    top = logs.max(axis=1).clip(-1e300)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(logs - top[:, None]).sum(axis=1))


def obstacle(fitted: Fitted) -> str | None:
    """Say why no row can be left out of this fit, if that is so."""
    if fitted.is_kl and _is_stored(fitted):
        return None
    if fitted.model is not None:
        return fitted.why_not_its_rows()
    if not fitted.is_kl:
        return (
            "Importance ratios hold under KL only, and this fit used another divergence. Pass "
            "model=, so that it can be fitted again without the rows."
        )
    if fitted.is_calibrated:
        return "Rows cannot be left out of calibrated draws. Pass model=, to score the fit itself."
    how = "gvi.sample(log_likelihood=True)" if fitted.saved else "pm.compute_log_likelihood"
    return f"This fit does not hold the loss of each row. Pass model=, or use {how}."


def pointwise(
    fitted: Fitted, observed: Names, random_seed: RandomState, names: Sequence[str] = ()
) -> tuple[xr.Dataset, list[Pointwise]]:
    """Return the draws of a fit under KL, and its rows. What was not stored is computed.

    Of the Deterministics, new draws have only the ``names``.
    """
    posterior = fitted.posterior
    if (count := posterior.sizes["chain"] * posterior.sizes["draw"]) < MIN_DRAWS:
        raise GVIError(
            f"The fit has {count} draws, too few for importance sampling. Draw at least "
            f"{MIN_DRAWS}, and preferably some thousands."
        )
    if _is_stored(fitted):
        chosen = select(observed, fitted.groups["log_likelihood"], "observed")
        found = [_stored(fitted, x, count) for x in chosen]
    else:
        fit, source, sizes = fitted.fit, fitted, posterior.sizes
        # Calibrated draws are not from the posterior that the ratios belong to, and q's are cheap.
        if fitted.is_calibrated or posterior.attrs.get("corrected") == 0:
            wanted = [x for x in names if x in fit.graph.model.named_vars]
            asked = fit.asking(draws=sizes["draw"], chains=sizes["chain"], var_names=wanted)
            again = draw(asked.asking(log_likelihood=False), as_generator(random_seed))
            source = Fitted(again, fitted.bambi or fitted.model)
        posterior, thetas = source.posterior, source.stored_thetas(fit.graph)
        if sum(x.data.size for x in fit.graph.observations.values()) > MANY_ROWS:
            every = slice(None, None, max(count // ENOUGH_DRAWS, 1))
            thetas = np.concatenate([x[every] for x in np.split(thetas, sizes["chain"])])
            posterior = posterior.isel(draw=every)
        chosen = select(observed, fit.graph.observations, "observed")
        found = [Pointwise.of(fit, x, thetas) for x in chosen]
    r_eff = _effective_share(posterior)
    return posterior, [replace(x, r_eff=r_eff) for x in found]


def _is_stored(fitted: Fitted) -> bool:
    has_loss = fitted.is_log_loss or "loss" in fitted.groups
    has_weights = fitted.saved is None or fitted.saved.settings["row_weight"] is not None
    has_logps = bool(fitted.groups.get("log_likelihood"))
    # Draws that were widened unasked come with the losses at the draws that they were made from.
    is_unasked = (
        fitted.saved is not None and fitted.saved.settings["request"]["calibrate"] == "auto"
    )
    is_posterior = is_unasked or not fitted.is_calibrated
    return has_loss and has_weights and has_logps and is_posterior


def _stored(fitted: Fitted, name: str, count: int) -> Pointwise:
    draws, saved = fitted.groups["log_likelihood"][name], fitted.saved
    like = template(draws) if draws.ndim > 2 else template(draws).expand_dims(f"{name}_dim_0")
    logps = stacked(draws).reshape(count, *like.shape)
    losses = logps if fitted.is_log_loss else stacked(fitted.groups["loss"][name])
    factor = saved.settings["weights"][name] / saved.settings["kl_weight"] if saved else 1.0
    factor *= -1 if fitted.is_log_loss else 1
    rows = fitted.weights(name, len(like))
    return Pointwise(lambda x: (logps[:, x], factor * losses[:, x]), rows, like, count)


def _effective_share(posterior: xr.Dataset) -> float:
    if posterior.attrs.get("corrected") == 0 or posterior.sizes["draw"] < MIN_DRAWS:
        return 1.0
    sizes = az.ess(few_entries(posterior), method="mean").data_vars.values()
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    share = float(np.nanmean(np.concatenate([np.ravel(x) for x in sizes]))) / count
    return share if share < INDEPENDENT else 1.0
