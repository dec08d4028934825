"""Move a group scale together with its effects, both as if centred and as if non-centred.

One of the two forms has a neck where the scale is near zero, and q's map may have it too. These
moves go in and out of it freely (Yu and Meng, 2011).
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import log

from pymc_gvi.execute.interpreter import Program
from pymc_gvi.execute.rewrites import split_checks
from pymc_gvi.fitting.fit import Fit
from pymc_gvi.graph.distributions import location_and_scale, parameters
from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.model import ModelGraph

#: The sizes of a step in a log scale, of which each proposal takes one.
STEPS = (0.2, 0.7, 2.0, 2.0)
#: The most proposals in a sweep. With fewer scales, there are three for each.
MAX_PROPOSALS = 6

Standardiser = Callable[[np.ndarray], list[np.ndarray]]


class Interweaving:
    """Metropolis steps on the scales that carry their effects along."""

    def __init__(self, fit: Fit, is_allowed: Callable[[np.ndarray], np.ndarray] | None) -> None:
        graph, structure = fit.graph, fit.problem.structure
        self._target, self._is_allowed = fit.target, is_allowed
        centred = [
            x for x in graph.layout.continuous if structure.involves[x.name] & structure.scales
        ]
        self._effects = [(x, found) for x in centred if (found := _standardiser(graph, x))]
        #: The coordinates that are proposed.
        self.scales = graph.layout.indices(structure.group_scales)
        self._scaled_by = structure.scaled_by

    def sweep(self, thetas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count, energies = len(thetas), self._target.energy(thetas, gradient=False)[0]
        for _ in range(min(3 * len(self.scales), MAX_PROPOSALS)):
            moved, log_ratios = thetas.copy(), energies.copy()
            steps = rng.choice(STEPS, count) * rng.standard_normal(count)
            chosen = rng.choice(self.scales, count)
            moved[np.arange(count), chosen] += steps
            # Half of the proposals hold a non-centred effect's product with its scale fixed.
            shrinks = (self._scaled_by == chosen[:, None]) * (steps * rng.integers(2, size=count))[
                :, None
            ]
            moved *= np.exp(-shrinks)
            log_ratios -= shrinks.sum(axis=1)
            with np.errstate(all="ignore"):
                # In the model's order, so that an effect follows those that it is centred on.
                for slot, standardiser in self._effects:
                    (mean, root), (new_mean, new_root) = standardiser(thetas), standardiser(moved)
                    gaps = thetas[:, slot.columns].reshape(mean.shape) - mean
                    for i in range(gaps.shape[-1]):
                        gaps[..., i] -= (root[..., i, :i] * gaps[..., :i]).sum(axis=-1)
                        gaps[..., i] /= root[..., i, i]
                    values = new_mean + (new_root * gaps[..., None, :]).sum(axis=-1)
                    moved[:, slot.columns] = values.reshape(count, -1)
                    stretches = np.diagonal(new_root, 0, -2, -1) / np.diagonal(root, 0, -2, -1)
                    log_ratios += np.log(stretches).reshape(count, -1).sum(axis=1)
                new_energies = self._target.energy(moved, gradient=False)[0]
                accepts = np.log(rng.random(count)) < log_ratios - new_energies
            if self._is_allowed:
                accepts &= self._is_allowed(moved)
            thetas = np.where(accepts[:, None], moved, thetas)
            energies = np.where(accepts, new_energies, energies)
        return thetas


def _standardiser(graph: ModelGraph, slot: Slot) -> Standardiser | None:
    """Return a function for an effect's prior mean and lower root, with one group to a row."""
    rv = graph.free[slot.name]
    op, transform = rv.owner.op, graph.model.rvs_to_transforms[rv]
    if isinstance(op, pm.MvNormal.rv_type) and transform is None:
        mean, cov = parameters(rv)
        mean, root = pt.broadcast_to(mean, slot.shape), pt.linalg.cholesky(cov)
    else:
        is_log = isinstance(op, pm.LogNormal.rv_type) and transform is log
        found = parameters(rv) if is_log else None if transform else location_and_scale(rv)
        if found is None:
            return None
        mean, root = pt.broadcast_to(found[0], slot.shape)[..., None], found[1][..., None, None]
    root = pt.broadcast_to(root, (*mean.shape, mean.shape[-1]))
    inputs = [x.input for x in graph.layout]
    program = Program(inputs, split_checks(graph.express([mean, root]))[0], inputs)
    return partial(_at, graph, program)


def _at(graph: ModelGraph, program: Program, thetas: np.ndarray) -> list[np.ndarray]:
    return program(*graph.layout.read(graph.with_start_state(thetas)).values())
