"""Coordinates in which a latent Gaussian process has a unit spread, whatever its kernel is.

The field is ``c + L z`` with z standard Normal, and the data put each entry at an estimate with
the precision h. Given the kernel, z then has the precision ``I + L' h L``, which is divided out.
"""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.graph.layout import Layout
from pymc_gvi.graph.structure.effects import Effect
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.rewrites import substitute


def mapped_field(
    effect: Effect,
    values: dict[Variable, Variable],
    precisions: Variable,
    estimates: Variable,
    x: Variable,
    back: bool,
) -> tuple[Variable, Variable, list[Variable]]:
    """Return the variable or ``back`` the point, the log stretch, and each entry as an effect."""
    mean, own, centre, root = substitute(_parts(effect), values)
    pulls = root.T * precisions
    factor = pt.linalg.cholesky(np.eye(effect.slot.size) + pulls @ root)
    shift = pt.linalg.solve_triangular(factor, pulls @ (estimates - centre), lower=True)
    is_diagonal = effect.unit is not None
    if back:
        gaps = x - mean
        z = gaps / own if is_diagonal else pt.linalg.solve_triangular(own, gaps, lower=True)
        result = factor.T @ z - shift
    else:
        z = pt.linalg.solve_triangular(factor.T, shift + x, lower=False)
        result = mean + (own * z if is_diagonal else own @ z)
    log_stretch = pt.log((own if is_diagonal else pt.diagonal(own)) / pt.diagonal(factor)).sum()
    sds = pt.sqrt((root**2).sum(axis=1))
    return result, log_stretch, [centre, sds, root @ z / sds, pt.ones_like(sds)]


def field_force(
    target: Target,
    layout: Layout,
    effect: Effect,
    thetas: np.ndarray,
    w: np.ndarray,
    nudges: np.ndarray,
) -> np.ndarray:
    """Return the gradient in each nudged entry, as if the prior did not tie it to the others."""
    inputs, columns = [x.input for x in layout.continuous], effect.slot.columns
    mean, own, _, root = _parts(effect)
    own = own if effect.unit is None else pt.diag(own)
    program, found = Program(inputs, [mean, own, root], inputs), []
    for part in np.array_split(np.arange(len(nudges)), nudges.size * effect.slot.size // 2**22 + 1):
        moved = thetas[part]
        means, owns, roots = program(*(x.read(moved) for x in layout.continuous))
        sds = np.linalg.norm(roots, axis=2)
        z = np.linalg.solve(roots, (sds * (w[part] + nudges[part]))[..., None])
        moved[:, columns] = means + (owns @ z)[..., 0]
        of_data = owns.mT @ target.energy(moved, "only")[1][:, columns, None] - z
        found.append(sds * np.linalg.solve(roots.mT, of_data)[..., 0])
    return np.vstack(found) + w[: len(nudges)] + nudges


def _parts(effect: Effect) -> list[Variable]:
    """Return the variable's own mean and root or unit, and those of what the data see."""
    ones = np.ones(effect.slot.size)
    mean, root = effect.mean * ones, (effect.factor * ones)[:, None] * effect.root
    if effect.unit is None:
        return [mean, effect.root, effect.offset + effect.factor * mean, root]
    return [mean, effect.unit * ones, effect.offset + root @ (mean / effect.unit), root]
