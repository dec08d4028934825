"""Score held-out rows by fitting again without them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from pymc_gvi.api.drawing import drawn
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.labels import labelled
from pymc_gvi.inference.draw.request import Request
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.workflow.folds import Folds
from pymc_gvi.workflow.parallel import run_each, warn_of
from pymc_gvi.workflow.refits import refit

#: Draws that score each fold.
DRAWS = 4000


def cross_validate(
    fit: Fit, folds: Folds, is_corrected: bool, client: Any, seed: int
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return each row's log predictive density when it is held out, and when it is not."""
    terms, request = (
        {n: x.term for n, x in fit.data.items()},
        Request(DRAWS, 1, correct=is_corrected),
    )
    for name in folds.of_row if folds.is_future else ():
        if (is_first := fit.graph.observations[name].is_first) is not None and is_first.ndim > 1:
            raise GVIError(
                f"The rows of {name!r} are whole series, so they have no order in time. Score a "
                "model with one row for each series and time, or leave out future."
            )
    outcomes = run_each(partial(_hold_out, fit, folds, request, seed), range(folds.count), client)
    warn_of({f"fold {fold + 1}": problems for fold, (_, problems) in enumerate(outcomes)})

    held = {name: np.full(terms[name].shape, np.nan) for name in folds.of_row}
    for fold, (densities, _) in enumerate(outcomes):
        for name, values in densities.items():
            held[name][folds.of_row[name] == fold] = values
    every_row = {name: np.arange(terms[name].rows) for name in held}
    seen, model = _predictive_densities(fit, every_row, request, seed)[0], fit.graph.labels
    return labelled(model, held), labelled(model, seen)


def _hold_out(
    fit: Fit, folds: Folds, request: Request, seed: int, fold: int
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    kept, held = folds.kept(fold), folds.held(fold)
    without = refit(fit, rows=kept, checks="later" if request.correct else "never", seed=seed)
    return _predictive_densities(without, held, request, seed)


@fit_settings()
def _predictive_densities(
    fit: Fit, rows: Mapping[str, np.ndarray], request: Request, seed: int
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Return the log predictive density of some rows of each observed variable, and warnings."""
    fit = drawn(fit, request, np.random.default_rng(seed))
    assert fit.draws is not None
    thetas = fit.draws.thetas
    densities, share = {}, 1 / len(thetas)
    for name, chosen in rows.items():
        parts = np.split(chosen, range(1000, len(chosen), 1000))
        logps = (fit.data[name].term.pointwise(["logp"], thetas, rows=x)[0] for x in parts)
        densities[name] = np.concatenate([special.logsumexp(x, axis=0, b=share) for x in logps])
    return densities, tuple(map(str, fit.verdict_on_draws.about("fit", "q")))
