"""Choose beta from the data."""

import warnings
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pymc.util import RandomState

from pymc_gvi.divergences import KL
from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.graph.distributions import is_discrete
from pymc_gvi.inference.draw import calibratable, sandwich
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.judge.likelihood import MOST_ROWS
from pymc_gvi.inference.request import LossChoice
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.workflow.draws import Names, select
from pymc_gvi.workflow.importance import Pointwise
from pymc_gvi.workflow.parallel import check_client, shared_seed, warn_of
from pymc_gvi.workflow.proper import proper_scores
from pymc_gvi.workflow.scores import Tally, pooled, scored_rows
from pymc_gvi.workflow.sweeping import Path, as_grid

BETAS = (1, 1.05, 1.1, 1.15, 1.2, 1.25, 1.3, 1.4, 1.5, 1.6, 1.8, 2)
#: The largest share of the rows that the score takes for outliers.
MOST_OUTLIERS = 0.5


@dataclass(frozen=True, eq=False)
class Tuning:
    """The beta that :func:`tune` chose, and its evidence.

    Attributes
    ----------
    beta
        The choice. At 1 it is the log loss.
    loss
        The loss with that beta, to pass to :func:`sample`.
    path
        The pilots, from the first to the choice.
    table
        By beta: ``squared_bias`` against the chosen fit, the sampling ``variance``, their sum
        ``error``, whether the fit ``converged``, its leave-one-out ``score``, and ``score_dse``,
        the standard error of the gap to the choice. Only fits that converged can be chosen.
    """

    beta: float
    loss: LossChoice
    path: tuple[float, ...]
    table: pd.DataFrame

    def __repr__(self) -> str:
        path = " -> ".join(f"{beta:g}" for beta in self.path)
        return f"beta = {self.beta:g} (pilots: {path})\n{self.table.round(3)}"


def tune(
    betas: ArrayLike = BETAS,
    *,
    pilot: float = 1.5,
    var_names: Names = None,
    progressbar: bool = True,
    client: Any = None,
    random_seed: RandomState = None,
    **choices: Any,
) -> Tuning:
    """Choose the beta of ``BetaLoss`` from the data.

    For continuous data, the iterated Warwick-Jones rule picks the beta whose posterior mean has the
    least estimated error: its squared distance from a robust pilot, plus its sandwich variance. The
    pick then becomes the pilot, until it stays put. Errors are averaged over the unconstrained
    coordinates, each in the first pilot's posterior standard deviations.

    Among labels and counts, outliers are too mild for that rule, which slides to the log loss.
    There the choice is the beta with the best ``proper_elpd``, as in :func:`loo`.

    Parameters
    ----------
    betas
        The candidates, where 1 is the log loss.
    pilot
        The first pilot, which has to be robust enough to ignore the outliers.
    var_names
        The continuous free variables whose error counts, all by default.
    client
        A ``dask.distributed.Client`` to run the refits on.
    progressbar, random_seed, **choices
        As in :func:`fit`, but the divergence is KL. With a dict as ``loss``, each ``BetaLoss`` in
        it takes the same beta.

    Returns
    -------
    Tuning

    Warns
    -----
    ConvergenceWarning
        If the fit of the first pilot or of the choice should not be trusted.
    UserWarning
        If the data cannot tell the candidates apart.
    """
    check_client(client)
    check_number("pilot", pilot, above=1)
    if not isinstance(choices.get("divergence", KL()), KL):
        raise GVIError(
            "tune reads the sandwich variance off the posterior, which holds under KL only. Leave "
            "out divergence, and use the chosen loss with any divergence afterwards."
        )
    pilot, seed = float(pilot), shared_seed(random_seed)
    grid = sorted({*as_grid("betas", betas), pilot})
    fits = Path("beta", grid, pilot, **choices)
    fits.start.data  # noqa: B018  (refuses a partitioned model before any fitting)
    graph = fits.start.graph
    columns = graph.layout.indices(select(var_names, (x.name for x in graph.layout.continuous)))
    found = fits.fit(partial(_measured, columns, seed), seed, False, client, progressbar)
    problems, unit = {beta: found[beta].warnings for beta in grid}, found[pilot].sds
    means = pd.DataFrame([found[beta].means / unit for beta in grid], pd.Index(grid, name="beta"))
    table = pd.DataFrame(
        {
            "squared_bias": 0.0,
            "variance": [np.mean((found[beta].errors / unit) ** 2) for beta in grid],
            "error": 0.0,
            "converged": [not problems[beta] for beta in grid],
        },
        means.index,
    )
    is_eligible, path = table["converged"] | (not table["converged"][pilot]), [pilot]
    tally, is_by_score = found[pilot].tally, any(map(is_discrete, graph.likelihoods))
    totals = pd.Series([tally.total(found[beta].scores) for beta in grid], means.index)

    # Each move lowers the variance, so the path ends.
    while True:
        table["squared_bias"] = ((means - means.loc[path[-1]]) ** 2).mean(axis=1)
        table["error"] = table["squared_bias"] + table["variance"]
        criterion = -totals if is_by_score else table["error"]
        if (best := float(criterion[is_eligible].idxmin())) in path:
            break
        path.append(best)
    table["score"] = totals
    table["score_dse"] = [tally.se(found[beta].scores - found[path[-1]].scores) for beta in grid]
    warn_of({f"beta={beta:g}": problems[beta] for beta in (pilot, path[-1])})
    is_worse = table["score"][path[-1]] - table["score"] > table["score_dse"]
    if len(grid) > 1 and not is_worse.any() and (is_by_score or table["squared_bias"].max() > 1):
        warnings.warn(
            f"The data cannot decide: no beta from {grid[0]:g} to {grid[-1]:g} predicts a standard "
            f"error worse than the choice, {path[-1]:g}. Choose by how far you trust the rows, and "
            "see with gvi.sweep whether your conclusions depend on it.",
            stacklevel=2,
        )
    return Tuning(path[-1], fits.choices[path[-1]], tuple(path), table)


class Measured(NamedTuple):
    """A fit's means and sds, the sampling sds of those means, and its rows' proper scores."""

    means: np.ndarray
    sds: np.ndarray
    errors: np.ndarray
    scores: np.ndarray
    tally: Tally
    warnings: tuple[str, ...]


@fit_settings()
def _measured(columns: np.ndarray, seed: int, fit: Fit) -> Measured:
    pattern, rng = fit.problem.family.noise, np.random.default_rng(seed)
    draws = fit.draw(pattern.noise(rng, max(2 * pattern.min_draws, 512)))
    thetas, errors = fit.target.complete(draws, rng), draws.std(axis=0)
    if not calibratable.obstacle(fit):  # Elsewhere the automatic weight has set the spread.
        found = sandwich.estimate(fit, thetas, most_rows=MOST_ROWS)
        errors[found.columns] *= found.ratios
    tables = []
    for name in fit.graph.observations:
        scored, rows = fit.data[name], Pointwise.of(fit, name, thetas)
        far, scores = scored.far.index if scored.far else np.arange(0), attrgetter("scores")
        tables.append(scored_rows(scored.term.data, rows.rows, far, *rows.measured(scores)))
    held, even, counts = (pooled(tables)[x].to_numpy().ravel() for x in ("held", "even", "count"))
    proper = proper_scores(held, even, counts, MOST_OUTLIERS)
    means, sds = draws[:, columns].mean(axis=0), draws[:, columns].std(axis=0)
    return Measured(means, sds, errors[columns], proper, Tally(counts), fit.verdict.warnings)
