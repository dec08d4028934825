"""Warn if the draws are not where the search ended, or miss another optimum that it found."""

from collections.abc import Iterator

import numpy as np

from pymc_gvi.fitting.fit import Fit
from pymc_gvi.fitting.outliers.explanations import APART
from pymc_gvi.verdict import Finding

OF_THE_SEARCH = ("breakdown", "rival", "lower_optimum")


def rivals(fit: Fit, thetas: np.ndarray) -> Iterator[Finding]:
    """Yield every finding of the kinds in ``OF_THE_SEARCH``."""
    mean = thetas.mean(axis=0)
    for reference in fit.references:
        found = [*reference.breakdown(fit.graph, mean), *reference.findings]
        yield from {x.kind: x for x in reversed(found)}.values()
    if fit.rival is None:
        return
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
