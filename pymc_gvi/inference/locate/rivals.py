"""Warn if the draws are not where the search ended, or miss another optimum that it found."""

from collections.abc import Iterator

import numpy as np

from pymc_gvi.inference.fit import Fit
from pymc_gvi.verdict import Finding

OF_THE_SEARCH = ("breakdown", "rival", "lower_optimum", "lack_of_fit")
#: The share of the draws within an sd of a fence, above which it shapes the answer.
PRESSING = 0.03


def rivals(fit: Fit, thetas: np.ndarray) -> Iterator[Finding]:
    """Yield every finding of the kinds in ``OF_THE_SEARCH``."""
    mean = thetas.mean(axis=0)
    for reference in fit.references:
        yield from reference.against(fit.graph, mean)


def collapses(fit: Fit, thetas: np.ndarray) -> Iterator[Finding]:
    """Find the scales whose draws press on the fence that keeps them from zero."""
    for fence in fit.target.fences:
        share = np.mean(thetas @ fence.normal > fence.offset - 1)
        if fence.column is not None and share > PRESSING:
            name = fit.graph.label_at(fence.column)
            yield Finding(
                "collapse",
                f"The data do not keep the scale {name!r} from zero, where a robust loss gains "
                f"without limit. It was held above that, and {share:.0%} of its draws lie against "
                "the bound.",
                "Give it a prior that vanishes at zero (InverseGamma).",
                name,
                share,
            )


def other_modes(fit: Fit) -> Iterator[Finding]:
    yield from fit.notes
    if fit.modes:
        own, other = fit.modes[:2]
        gaps = np.abs(other.mean - own.mean) / np.maximum(own.sd, other.sd)
        name = fit.graph.label_at(column := int(gaps.argmax()))
        yield Finding(
            "modes",
            f"There is a rival optimum, nearly as good as this one: {name!r} is "
            f"{other.mean[column]:.3g} there and {own.mean[column]:.3g} here (unconstrained). The "
            "draws cover one mode only.",
            "Rule one out with a prior, or choose one with start= and starts=1. Under KL, "
            "gvi.sample(correct=True) gives each its share.",
            name,
            gaps[column],
        )
