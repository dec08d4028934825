"""Look for signs that the likelihood is wrong for the rows that a robust loss has kept."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial.distance import cdist

from pymc_gvi.execute.rewrites import by_value
from pymc_gvi.fitting.fit import Fit
from pymc_gvi.graph.distributions import location_and_scale
from pymc_gvi.objective.data import LOW_WEIGHT, LocalData
from pymc_gvi.sampling import sandwich
from pymc_gvi.verdict import Finding

#: The rows that are looked at, and the parameters above which the spread is not checked unasked.
MOST_ROWS, MOST_PARAMETERS = 20_000, 100
#: The spread is too narrow if the sandwich variance, less this many standard errors, is still
#: this many times the posterior's.
STANDARD_ERRORS, TOO_NARROW = 2.5, 1.3
#: The same for the scale of the noise, which any tails that are a little heavy would fail.
TOO_NARROW_FOR_A_SCALE = 3.0
#: A discounted row is in company if most of this many nearest rows are discounted too.
NEIGHBOURS = 4
#: The discounted rows whose company is looked at.
MOST_DISCOUNTED = 300


def doubt(fit: Fit, rng: np.random.Generator) -> Fit:
    if fit.verdict.about("fit") or not isinstance(fit.target.data, LocalData):
        return fit
    own = np.random.default_rng(0)
    return fit.finding([*_spread(fit, own), *_company(fit, own)])


def _spread(fit: Fit, rng: np.random.Generator) -> Iterator[Finding]:
    """Compare with the sandwich, unless the user has set the spread by a fixed weight."""
    pattern = fit.problem.family.noise
    is_automatic = all(fit.data.losses[name].weight == "auto" for name in fit.graph.observations)
    if not is_automatic or sandwich.obstacle(fit):
        return
    if len(sandwich.global_columns(fit)) > MOST_PARAMETERS:
        return
    thetas = fit.draw(pattern.noise(rng, max(pattern.min_draws, 1024)))
    found = sandwich.estimate(fit, thetas, most_rows=MOST_ROWS)
    least = found.ratios**2 * np.exp(-STANDARD_ERRORS * found.errors)
    noises = _noise_scales(fit)
    limits = np.where(np.isin(found.columns, noises), TOO_NARROW_FOR_A_SCALE, TOO_NARROW)
    if (is_narrow := (least > limits) & (found.freedom >= sandwich.MIN_FREEDOM)).any():
        worst = pd.Series(found.ratios, map(fit.graph.label_at, found.columns))[is_narrow].nlargest(
            3
        )
        sizes = ", ".join(f"{ratio:.1f} times for {name!r}" for name, ratio in worst.items())
        yield Finding(
            "too_narrow",
            "The intervals are too narrow. The rows scatter more than the likelihood allows, so "
            f"the sampling sd exceeds the posterior's: {sizes}.",
            "Pass calibrate=True, or labels for clustered rows, or use a likelihood that allows "
            "for it, such as the negative binomial for counts.",
            worst.index[0],
            worst.iloc[0],
        )


def _noise_scales(fit: Fit) -> np.ndarray:
    """Return the coordinates that set the scale of a likelihood, and not its location."""
    pairs = [
        x
        for o in fit.graph.observations.values()
        if o.distribution is not None and (x := location_and_scale(o.distribution))
    ]
    alone = by_value([scale for _, scale in pairs]) - by_value([mean for mean, _ in pairs])
    return fit.graph.layout.indices(x.name for x in fit.graph.layout if x.input in alone)


def _company(fit: Fit, rng: np.random.Generator) -> Iterator[Finding]:
    centre = fit.target.complete(fit.draw(np.zeros((1, len(fit.problem.family.noise.order)))))
    for name in fit.graph.observations:
        term = fit.data.terms[name]
        if not fit.data.losses[name].redescends or len(term.shape) != 1:
            continue
        rows = np.sort(rng.permutation(term.rows)[:MOST_ROWS])
        is_low = fit.data.row_weights(centre, {name: rows})[name][0] < LOW_WEIGHT
        if is_low.sum() < NEIGHBOURS or len(rows) < 4 * NEIGHBOURS:
            continue
        places = {"in time": rows[:, None]} if _is_in_time(fit, name) else {}
        if fit.graph.observations[name].is_first is None:
            places["in the predictors"] = term.predictors(rows)
        for where, table in places.items():
            if table.size and (found := _in_company(table, is_low, rng)).size:
                yield Finding(
                    "neighbours",
                    f"The discounted rows of {name!r} are neighbours {where}, such as those at "
                    f"positions {rows[found][:5].tolist()}. They may share a cause that the model "
                    "lacks a term for, and the fit does not describe them.",
                    variable=name,
                )
                break


def _is_in_time(fit: Fit, name: str) -> bool:
    model = fit.graph.model
    labels = model.coords.get(next(iter(model.named_vars_to_dims.get(name, ())), None))
    is_dated = pd.api.types.infer_dtype(labels or ()).startswith(("date", "period"))
    return is_dated or fit.graph.observations[name].is_first is not None


def _in_company(table: np.ndarray, is_low: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the discounted rows among others, if they are far more than chance would give."""
    # Ranks are free of units, and the noise orders rows that are tied.
    ranks = stats.rankdata(table, axis=0) + rng.uniform(-0.01, 0.01, table.shape)
    low = np.sort(rng.permutation(np.flatnonzero(is_low))[:MOST_DISCOUNTED])
    nearest = np.argpartition(cdist(ranks[low], ranks), NEIGHBOURS)[:, : NEIGHBOURS + 1]
    found = low[is_low[nearest].sum(axis=1) - 1 > NEIGHBOURS / 2]
    by_chance = len(low) * stats.binom.sf(NEIGHBOURS // 2, NEIGHBOURS, is_low.mean())
    return found if len(found) > NEIGHBOURS - 1 + 6 * by_chance else low[:0]
