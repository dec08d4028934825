"""Measure q's error by short chains, where importance sampling could not show it to be right."""

from dataclasses import replace

import numpy as np

from pymc_gvi.divergences import KL
from pymc_gvi.inference.draw import importance
from pymc_gvi.inference.draw.chains import DRAWS, ShortChains, obstacle
from pymc_gvi.inference.draw.check import errors_of, measured, poor_family
from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.refine import anneal
from pymc_gvi.inference.refine.polish import polish

#: The elements for each draw, up to which a family is also fitted under KL to check it.
CHEAP = 30_000


def check(fit: Fit, rng: np.random.Generator) -> Steps:
    problem = fit.problem
    if fit.verdict.is_right or fit.verdict.is_broken:
        return fit
    if obstacle(fit):
        is_cheap = fit.cost < CHEAP and not (anneal.suits(problem) or problem.partitions)
        is_twinned = is_cheap and problem.blocks and not problem.is_stochastic
        if is_twinned and fit.verdict.converged:
            return (yield from _check_family(fit, rng))
        return fit
    short = ShortChains(fit, DRAWS, 1, rng)
    yield from short.run()
    return measured(fit, short, errors_of(fit, short, rng))


def _check_family(fit: Fit, rng: np.random.Generator) -> Steps:
    """Fit the same family under KL, whose error shows whether the family suits the model."""
    blocks = [replace(x, divergence=KL()) for x in fit.problem.blocks]
    twin = fit.but(problem=replace(fit.problem, blocks=blocks))
    for step in polish(twin, rng):
        twin = step or twin
        yield None
    twin, faults = twin.but(problem=replace(fit.problem, blocks=())), []
    if not importance.compare(twin, rng).is_right:
        short = ShortChains(twin, DRAWS, 1, rng)
        yield from short.run()
        if large := [x for x in errors_of(twin, short, rng) if x.is_large]:
            faults = [poor_family(fit, large)]
    checked = f"{fit.verdict.checked}; the family was checked by its fit under KL"
    return fit.judged(checked=checked).finding(faults)
