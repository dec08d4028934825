"""What a report says first: which model was fitted, and how sound another method's draws are."""

from collections.abc import Iterator

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from pymc.printing import str_for_dist

from pymc_gvi.verdict import Finding
from pymc_gvi.workflow.draws import few_entries
from pymc_gvi.workflow.fitted import Fitted

#: Chains are sound up to this R-hat, and with this many effective draws (Vehtari et al., 2021).
MAX_RHAT, MIN_EFFECTIVE = 1.01, 400


def described(fitted: Fitted) -> tuple[str, ...]:
    """Return lines on the rows, the likelihood and the priors."""
    observed = fitted.groups.get("observed_data", xr.Dataset())
    rows = [f"{len(np.atleast_1d(x)):,} rows of {name}" for name, x in observed.items()]
    lines = [f"Fitted to {' and '.join(rows)}."] * bool(rows)
    if fitted.bambi:
        lines += [fitted.bambi.formula.main, *fitted.bambi.formula.additionals]
    if model := fitted.model:
        lines += [str_for_dist(rv) for rv in (*model.observed_RVs, *model.free_RVs)]
    return tuple(lines)


def are_chains(fitted: Fitted) -> bool:
    return "sample_stats" in fitted.groups and fitted.posterior.sizes["chain"] > 1


def of_other_draws(fitted: Fitted) -> Iterator[Finding]:
    """Apply the usual checks of MCMC."""
    if not are_chains(fitted):
        return
    with np.errstate(all="ignore"):
        draws = few_entries(fitted.reported)
        rhats = pd.Series({name: float(x.max()) for name, x in az.rhat(draws).items()})
        sizes = pd.Series({name: float(x.min()) for name, x in az.ess(draws).items()})
    diverged = int(np.sum(fitted.groups["sample_stats"].get("diverging", 0)))
    checks = {
        f"the R-hat of {rhats.idxmax()!r} is {rhats.max():.2f}": rhats.max() > MAX_RHAT,
        f"{sizes.idxmin()!r} has {sizes.min():.0f} effective draws": sizes.min() < MIN_EFFECTIVE,
        f"{diverged} transitions diverged": diverged,
    }
    if faults := [fault for fault, is_found in checks.items() if is_found]:
        remedy = "Draw more, raise target_accept, or use the other parameterisation."
        yield Finding("not_mixed", f"The chains are unsound: {', and '.join(faults)}.", remedy)
