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
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.run import refit
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.workflow.folds import Folds
from pymc_gvi.workflow.parallel import run_each, warn_of

#: Draws that score each fold.
DRAWS = 4000
#: The log predictive densities of some rows of each observed variable, and the fit's warnings.
Densities = tuple[dict[str, np.ndarray], tuple[str, ...]]


def cross_validate(fit: Fit, folds: Folds, client: Any, seed: int) -> dict[str, list[xr.DataArray]]:
    """Return each row's log predictive density when it is held out, and when it is not."""
    for name in folds.pieces if folds.is_future else ():
        if (is_first := fit.graph.observations[name].is_first) is not None and is_first.ndim > 1:
            raise GVIError(
                f"The rows of {name!r} are whole series, so they have no order in time. Score a "
                "model with one row for each series and time, or leave out future."
            )
    fit = fit.asking(draws=DRAWS, chains=1)
    outcomes = run_each(partial(_hold_out, fit, folds, seed), range(folds.count), client)
    warn_of({f"fold {fold + 1}": problems for fold, (_, problems) in enumerate(outcomes)})
    seen, found = _densities(fit, {x: fit.data[x].offered.index for x in folds.pieces}, seed)[0], {}
    for name, pieces in folds.pieces.items():
        held = np.zeros(fit.data[name].term.shape)
        held[pieces.rows[pieces.folds < 0]] = np.nan
        for fold, (densities, _) in enumerate(outcomes):
            is_held = pieces.folds == fold
            held[pieces.rows[is_held]] += (densities[name].T * pieces.shares[is_held]).T
        rows = fit.data[name].offered
        arrays = (rows.filled(x, np.nan) for x in (held[rows.index], seen[name]))
        found[name] = [labelled(fit.graph.labels, {name: x})[name] for x in arrays]
    return found


def _hold_out(fit: Fit, folds: Folds, seed: int, fold: int) -> Densities:
    kept = {name: folds.kept(fold, name, fit.data[name].offered) for name in folds.pieces}
    held = {name: x.rows[x.folds == fold] for name, x in folds.pieces.items()}
    return _densities(refit(fit, fit.problem.on_rows(kept), seed), held, seed)


@fit_settings()
def _densities(fit: Fit, rows: Mapping[str, np.ndarray], seed: int) -> Densities:
    fit = drawn(fit, np.random.default_rng(seed))
    assert fit.draws is not None
    thetas, densities = fit.draws.thetas, {}
    for name, chosen in rows.items():
        parts = np.split(chosen, range(1000, len(chosen), 1000))
        logps = (fit.data[name].pointwise(["logp"], thetas, x)[0] for x in parts)
        densities[name] = np.concatenate([special.logsumexp(x, 0, 1 / len(thetas)) for x in logps])
    return densities, tuple(map(str, fit.verdict_on_draws.about("fit", "q")))
