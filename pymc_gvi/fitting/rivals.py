"""Warn of another optimum that the draws do not reach."""

from collections.abc import Iterator

import numpy as np

from pymc_gvi.fitting.fit import Fit
from pymc_gvi.verdict import Finding

#: Two optima are apart if some coordinate differs by this many sds.
APART = 3.0


def rivals(fit: Fit, thetas: np.ndarray) -> Iterator[Finding]:
    if fit.rival is None:
        return
    mean = thetas.mean(axis=0)
    gaps = np.abs(fit.rival.mean - mean) / np.maximum(thetas.std(axis=0), fit.rival.sd)
    if gaps[column := int(gaps.argmax())] > APART:
        name = fit.graph.layout.name_at(column)
        yield Finding(
            "rival",
            f"There is a rival optimum, nearly as good as this one: {name!r} is "
            f"{fit.rival.mean[column]:.3g} there and {mean[column]:.3g} here (unconstrained). The "
            "draws cover one mode only.",
            "Rule one out with a prior or an ordered transform, choose one with start= and "
            "starts=1, or use pm.sample_smc.",
            name,
            gaps[column],
        )
