"""Look for signs that the likelihood is wrong for the rows that a robust loss has kept."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from pymc_gvi.graph.labels import by_row, entry_labels
from pymc_gvi.inference.draw import calibratable, sandwich
from pymc_gvi.inference.draw.dependence import times_of
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.outliers.misfit import MOST_IGNORED, lack_of_fit
from pymc_gvi.inference.locate.outliers.rows import Rows
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.inference.runtime import untimed
from pymc_gvi.times import plain_dates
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


@untimed()
def check_likelihood(fit: Fit, rng: np.random.Generator) -> Fit:
    """Nothing is looked for in a fit that has failed, or whose chains have."""
    has_chains = fit.draws and fit.draws.stats
    faults = fit.verdict_on_draws.about("fit", "q") if has_chains else fit.verdict.about("fit")
    if any(x.kind != "lack_of_fit" for x in faults) or fit.problem.partitions:
        return fit
    own = np.random.default_rng(0)
    fit = fit if faults else fit.finding(_misfit(fit, own))
    return fit.finding([*_spread(fit, own), *_company(fit, own)])


def _misfit(fit: Fit, rng: np.random.Generator) -> Iterator[Finding]:
    rows = {name: fit.data[name] for name in fit.problem.plain.data}
    target = replace(fit.target, data=rows, groups=()).thinned(MOST_ROWS, rng)
    centre = fit.centre[:, : fit.graph.layout.size]
    if max(target.ignored(centre).values(), default=0) > MOST_IGNORED:
        plain = fit.problem.plain.each(lambda x: x.on_sample(target.data[x.name].sample))
        yield from lack_of_fit(Rows.of(plain, target), centre[0], True)


def _spread(fit: Fit, rng: np.random.Generator) -> Iterator[Finding]:
    """Compare with the sandwich, unless the user has set the spread by a fixed weight."""
    names, is_automatic = fit.graph.observations, calibratable.is_automatic(fit)
    is_in_time = any(times_of(fit.graph, name) is not None for name in names)
    if not (is_automatic or is_in_time) or calibratable.obstacle(fit):
        return
    if len(calibratable.global_columns(fit)) > MOST_PARAMETERS:
        return
    thetas = sandwich.draws_for(fit, 1024, rng)
    found = too_narrow(fit, sandwich.estimate(fit, thetas, most_rows=MOST_ROWS))
    yield from (x for x in found if is_automatic or x.kind == "autocorrelated")


def too_narrow(fit: Fit, found: sandwich.Sandwich) -> Iterator[Finding]:
    least = found.ratios**2 * np.exp(-STANDARD_ERRORS * found.errors)
    noises = calibratable.noise_scales(fit)
    limits = np.where(np.isin(found.columns, noises), TOO_NARROW_FOR_A_SCALE, TOO_NARROW)
    is_narrow = (least > limits) & (found.freedom >= sandwich.MIN_FREEDOM) & found.is_quadratic
    if not is_narrow.any():
        return
    ratios = sandwich.by_label(fit, found, np.where(is_narrow, found.ratios, np.nan))
    worst = ratios.dropna().nlargest(3)
    sizes = ", ".join(f"{ratio:.1f} times for {name!r}" for name, ratio in worst.items())
    kind, cause = "too_narrow", "The rows scatter more than the likelihood allows"
    cure = calibratable.cure(fit)
    if (is_narrow & (found.by_time**2 > TOO_NARROW)).any():
        kind, cause = "autocorrelated", "The residuals are autocorrelated in time"
        cure = "add a term that follows them, such as a pm.AR or a random walk"
    yield Finding(
        kind,
        f"The intervals are too narrow. {cause}, so the sampling sd exceeds the posterior's: "
        f"{sizes}.",
        f"Pass calibrate=True, or labels for clustered rows, or {cure}.",
        worst.index[0],
        worst.iloc[0],
    )


def _company(fit: Fit, rng: np.random.Generator) -> Iterator[Finding]:
    centre = fit.centre
    for name in fit.graph.observations:
        scored = fit.data[name]
        if len((term := scored.term).shape) != 1 or "weight" not in term.names:
            continue
        rows = scored.rows.sample(MOST_ROWS, rng).written_out()
        is_low = scored.loss_weights(centre, rows)[0] < LOW_WEIGHT
        if is_low.sum() < NEIGHBOURS or len(rows) < 4 * NEIGHBOURS:
            continue
        when, is_series = times_of(fit.graph, name), scored.observation.is_first is not None
        places = {"in time": rows[:, None]} if is_series else {}
        places |= {} if when is None else {"in time": when[rows, None]}
        if not is_series:
            places["in the predictors"] = term.predictors(rows)
        for where, table in places.items():
            if table.size and (found := _in_company(table, is_low, rng)).size:
                labels = entry_labels(by_row(fit.graph, {name: np.zeros(term.shape)})[name])
                some = plain_dates(", ".join(labels[i] for i in rows[found][:5]))
                yield Finding(
                    "neighbours",
                    f"The discounted rows of {name!r} are neighbours {where}, such as {some}. "
                    "They may share a cause that the model lacks a term for, and the fit does not "
                    "describe them.",
                    variable=name,
                )
                break


def _in_company(table: np.ndarray, is_low: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the discounted rows among others, if they are far more than chance would give."""
    # Ranks are free of units, and the noise orders rows that are tied.
    ranks = stats.rankdata(table, axis=0) + rng.uniform(-0.01, 0.01, table.shape)
    low = np.sort(rng.permutation(np.flatnonzero(is_low))[:MOST_DISCOUNTED])
    nearest = np.argpartition(cdist(ranks[low], ranks), NEIGHBOURS)[:, : NEIGHBOURS + 1]
    found = low[is_low[nearest].sum(axis=1) - 1 > NEIGHBOURS / 2]
    by_chance = len(low) * stats.binom.sf(NEIGHBOURS // 2, NEIGHBOURS, is_low.mean())
    return found if len(found) > NEIGHBOURS - 1 + 6 * by_chance else low[:0]
