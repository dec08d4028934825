"""Score held-out rows by fitting again without them."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pymc_gvi.errors import GVIError
from pymc_gvi.inference import results
from pymc_gvi.inference.approximation import GVIApproximation
from pymc_gvi.inference.readings import graph_of, local_data, predictive_densities
from pymc_gvi.inference.refit import refit
from pymc_gvi.workflow.parallel import run_each, warn_of

#: Draws that score each fold.
DRAWS = 4000


def cross_validate(
    approx: GVIApproximation, names: list[str], folds: int, client: Any, seed: int
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return each row's log predictive density when it is held out, and when it is not."""
    terms, rng = local_data(approx).terms, np.random.default_rng(seed)
    if single := [name for name in names if terms[name].rows < 2]:
        raise GVIError(
            f"{single[0]!r} is one row, as a whole time series is, so no part can be held out. "
            "Leave it out of observed."
        )
    if folds > (most := max(terms[name].rows for name in names)):
        raise GVIError(f"folds is {folds}, but there are {most} rows. Pass at most that many.")
    fold_of = {name: rng.permutation(terms[name].rows) % folds for name in names}
    outcomes = run_each(partial(_hold_out, approx, fold_of, seed), range(folds), client)
    warn_of({f"fold {fold + 1}": problems for fold, (_, problems) in enumerate(outcomes)})

    held = {name: np.empty(terms[name].shape) for name in names}
    for fold, (densities, _) in enumerate(outcomes):
        for name, values in densities.items():
            held[name][fold_of[name] == fold] = values
    every_row = {name: np.arange(terms[name].rows) for name in names}
    seen, model = predictive_densities(approx, every_row, DRAWS, seed), graph_of(approx).model
    return results.labelled(model, held), results.labelled(model, seen)


def _hold_out(
    approx: GVIApproximation, fold_of: dict[str, np.ndarray], seed: int, fold: int
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    kept = {name: np.flatnonzero(x != fold) for name, x in fold_of.items()}
    held = {name: np.flatnonzero(x == fold) for name, x in fold_of.items() if fold in x}
    fit = refit(approx, rows=kept, random_seed=seed)
    return predictive_densities(fit, held, DRAWS, seed), fit.warnings
