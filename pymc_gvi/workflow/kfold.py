"""Score held-out rows by fitting again without them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from pymc_gvi.errors import GVIError
from pymc_gvi.fitting.fit import Fit
from pymc_gvi.storage.groups import labelled
from pymc_gvi.workflow.parallel import run_each, warn_of
from pymc_gvi.workflow.refits import refit

#: Draws that score each fold.
DRAWS = 4000


def cross_validate(
    fit: Fit, names: list[str], folds: int, client: Any, seed: int
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return each row's log predictive density when it is held out, and when it is not."""
    terms, rng = fit.data.terms, np.random.default_rng(seed)
    if single := [name for name in names if terms[name].rows < 2]:
        raise GVIError(
            f"{single[0]!r} is one row, as a whole time series is, so no part can be held out. "
            "Leave it out of observed."
        )
    if folds > (most := max(terms[name].rows for name in names)):
        raise GVIError(f"folds is {folds}, but there are {most} rows. Pass at most that many.")
    fold_of = {name: rng.permutation(terms[name].rows) % folds for name in names}
    outcomes = run_each(partial(_hold_out, fit, fold_of, seed), range(folds), client)
    warn_of({f"fold {fold + 1}": problems for fold, (_, problems) in enumerate(outcomes)})

    held = {name: np.empty(terms[name].shape) for name in names}
    for fold, (densities, _) in enumerate(outcomes):
        for name, values in densities.items():
            held[name][fold_of[name] == fold] = values
    every_row = {name: np.arange(terms[name].rows) for name in names}
    seen, model = _predictive_densities(fit, every_row, DRAWS, seed), fit.graph.model
    return labelled(model, held), labelled(model, seen)


def _hold_out(
    fit: Fit, fold_of: dict[str, np.ndarray], seed: int, fold: int
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    kept = {name: np.flatnonzero(x != fold) for name, x in fold_of.items()}
    held = {name: np.flatnonzero(x == fold) for name, x in fold_of.items() if fold in x}
    without = refit(fit, rows=kept, seed=seed)
    return _predictive_densities(without, held, DRAWS, seed), without.verdict.warnings


def _predictive_densities(
    fit: Fit, rows: Mapping[str, np.ndarray], draws: int, seed: int
) -> dict[str, np.ndarray]:
    """Return the log predictive density of some rows of each observed variable."""
    rng, terms = np.random.default_rng(seed), fit.data.terms
    thetas, densities = fit.target.complete(fit.sample(draws, rng), rng), {}
    for name, chosen in rows.items():
        parts = np.split(chosen, range(1000, len(chosen), 1000))
        logps = (terms[name].pointwise(["logp"], thetas, rows=part)[0] for part in parts)
        densities[name] = np.concatenate([special.logsumexp(x, axis=0, b=1 / draws) for x in logps])
    return densities
