"""Warn of another optimum that the draws do not reach."""

from collections.abc import Iterator

import numpy as np

from pymc_gvi.fitting.fit import Fit

#: Two optima are apart if some coordinate differs by this many sds.
APART = 3.0
RIVAL = "There is a rival optimum, nearly as good as this one"


def rivals(fit: Fit, thetas: np.ndarray) -> Iterator[str]:
    if fit.rival is None:
        return
    mean = thetas.mean(axis=0)
    gaps = np.abs(fit.rival.mean - mean) / np.maximum(thetas.std(axis=0), fit.rival.sd)
    if gaps[column := int(gaps.argmax())] > APART:
        yield (
            f"{RIVAL}: {fit.graph.layout.name_at(column)!r} is {fit.rival.mean[column]:.3g} there "
            f"and {mean[column]:.3g} here (unconstrained). The draws cover one mode only. Rule one "
            "out with a prior or an ordered transform, choose one with start= and starts=1, or "
            "use pm.sample_smc."
        )
