"""Choose beta from the data."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pymc.util import RandomState

from pymc_gvi.divergences import KL
from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.fitting.fit import Fit
from pymc_gvi.objective.choices import LossChoice
from pymc_gvi.workflow.draws import Names, select
from pymc_gvi.workflow.parallel import check_client, shared_seed, warn_of
from pymc_gvi.workflow.sweeping import Path, as_grid

BETAS = (1, 1.05, 1.1, 1.15, 1.2, 1.25, 1.3, 1.4, 1.5, 1.6, 1.8, 2)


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
        ``error``, and whether the fit ``converged``. Only fits that did can be chosen.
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
    """Choose the beta of ``BetaLoss`` by the iterated Warwick-Jones rule.

    The rule picks the beta whose posterior mean has the least estimated error: its squared distance
    from a robust pilot, plus its sandwich variance. The pick then becomes the pilot, until it stays
    put. Errors are averaged over the unconstrained coordinates, each in the first pilot's posterior
    standard deviations, so the choice does not depend on units.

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
    fits = Path("beta", grid, pilot, choices, seed, checks="never")
    fits.run.fit.data  # noqa: B018  (refuses a partitioned model before any fitting)
    layout = fits.run.fit.graph.layout
    columns = layout.indices(select(var_names, (slot.name for slot in layout.continuous)))
    read = partial(_sandwich_moments, columns=columns, seed=seed)
    found, problems = fits.fit(read, client, progressbar)

    unit = found[pilot][1]
    means = pd.DataFrame([found[beta][0] / unit for beta in grid], pd.Index(grid, name="beta"))
    table = pd.DataFrame(
        {
            "squared_bias": 0.0,
            "variance": [np.mean(found[beta][2] / unit**2) for beta in grid],
            "error": 0.0,
            "converged": [not problems[beta] for beta in grid],
        },
        means.index,
    )
    is_eligible, path = table["converged"] | (not table["converged"][pilot]), [pilot]
    # Each move lowers the variance, so the path ends.
    while True:
        table["squared_bias"] = ((means - means.loc[path[-1]]) ** 2).mean(axis=1)
        table["error"] = table["squared_bias"] + table["variance"]
        if (best := float(table["error"][is_eligible].idxmin())) in path:
            break
        path.append(best)
    warn_of({f"beta={beta:g}": problems[beta] for beta in (pilot, path[-1])})
    return Tuning(path[-1], fits.choices[path[-1]], tuple(path), table)


def _sandwich_moments(fit: Fit, columns: np.ndarray, seed: int) -> tuple[np.ndarray, ...]:
    """Return the posterior's means and sds, and the sampling variance of those means.

    A row pulls a mean by its covariance with the row's weighted loss. The squared pulls add up to
    the sandwich variance (the infinitesimal jackknife).
    """
    problem, target, rng = fit.problem, fit.target, np.random.default_rng(seed)
    noise = problem.family.noise.noise(rng, max(2 * problem.family.noise.min_draws, 512))
    thetas = target.complete(problem.q.draw(fit.params, noise), rng)
    watched, variance = thetas[:, columns], np.zeros(len(columns))
    deviations = (watched - watched.mean(axis=0)).T / len(thetas)
    for name in problem.graph.observations:
        term, total = fit.data.terms[name], np.zeros(len(columns))
        for first in range(0, term.rows, 2000):
            rows = slice(first, first + 2000)
            (losses,) = term.pointwise(["loss"], thetas, target.powers[name], rows)
            pulls = deviations @ losses.reshape(len(thetas), -1)
            pulls *= target.weights[name] * term.scale / target.temperature
            variance, total = variance + (pulls**2).sum(axis=1), total + pulls.sum(axis=1)
        variance -= total**2 / np.prod(term.shape)
    return watched.mean(axis=0), watched.std(axis=0), variance
