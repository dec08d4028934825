"""Bind the user's choice of family to a model, or choose one."""

from collections.abc import Sequence

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.families import Conditional, Family, FullRank, LowRank, MeanField, Sparse
from pymc_gvi.families.base import CHEAP_DENSE, BoundFamily, Context
from pymc_gvi.families.conditional import MAX_GLOBAL
from pymc_gvi.families.functions import FamilyFunctions
from pymc_gvi.families.sparse import bind_sparse, has_series
from pymc_gvi.inference.objective.choices import Block

FAMILIES: dict[str, Family] = {
    "meanfield": MeanField(),
    "fullrank": FullRank(),
    "lowrank": LowRank(),
    "conditional": Conditional(),
    "sparse": Sparse(),
}
#: The most coordinates in a block whose marginal has a dense covariance.
MAX_DENSE_BLOCK = 2000
#: The most coordinates for which a sparse GP learns a dense covariance from noisy gradients.
MAX_DENSE_GP = 50


def bind_family(family: str | Family | BoundFamily, context: Context) -> tuple[BoundFamily, str]:
    """Return the family for this model, and the reason for it."""
    reason = "it was asked for"
    if isinstance(family, BoundFamily):  # A fit of format 1 or 2 kept no more of its request.
        if family.size == context.layout.size:
            return family, reason
        if family.name not in FAMILIES:
            raise GVIError(
                f"The Approximation has {family.size} parameters, and this model has "
                f"{context.layout.size}. Pass the model that was fitted, or a new family."
            )
        family = family.name
    if isinstance(family, str) and family == "auto":
        is_series = not context.structure.is_network and has_series(context)
        if is_series and not isinstance(found := bind_sparse(context), str):
            return found, "a long variable is tied to its neighbours, as a series or a map is"
        family, reason = _automatic_family(context)
    if isinstance(family, str) and family in FAMILIES:
        family = FAMILIES[family]
    if not isinstance(family, Family):
        got = repr(family) if isinstance(family, str | type) else f"a {type(family).__name__}"
        raise GVIError(
            f"family must be 'auto', {quoted(FAMILIES)}, an object from gvi.families or a PyMC "
            f"Approximation, got {got}. To go on from ArviZ data, pass gvi.restore(idata, model)."
        )
    return family.bind(context), reason


def check_blocks(q: FamilyFunctions, blocks: Sequence[Block]) -> None:
    """Refuse a family whose marginals the divergences cannot be taken on."""
    for block in blocks:
        if block.prior.size > MAX_DENSE_BLOCK and not q.family.is_diagonal:
            raise GVIError(
                f"Under the {q.family.name} family, a block of {block.divergence!r} holds at most "
                f"{MAX_DENSE_BLOCK} coordinates, and {quoted(block.names)} have "
                f"{block.prior.size}. Use family='meanfield', or name fewer variables in a dict."
            )
        # The marginal is Gaussian if it is linear in the noise.
        a, b = np.random.default_rng(0).normal(size=(2, len(q.family.noise.order)))
        x = q.draw(q.any_member(), np.array([0 * a, a, b, a - 3 * b]))[:, block.index]
        x = x[1:] - x[0]
        if not np.allclose(x[2], x[0] - 3 * x[1], rtol=1e-6, atol=1e-8):
            raise GVIError(
                f"{block.divergence!r} is computed for a Gaussian q, and the {q.family.name} "
                f"family is not Gaussian in {quoted(block.names)}. Use KL() with this family, or "
                "a Gaussian family such as 'fullrank'."
            )


def _automatic_family(context: Context) -> tuple[Family, str]:
    layout, structure = context.layout, context.structure
    if structure.has_inducing_points and layout.size <= MAX_DENSE_GP:
        return FullRank(), "the model is a small sparse GP"
    if structure.is_network:
        return MeanField(), "the model is trained as a network"
    local = Conditional().local_names(context)
    shared = layout.size - len(layout.indices(local))
    if local and shared <= MAX_GLOBAL and not set(local) & set(context.gaussian):
        return Conditional(), f"the spread of {quoted(local)} depends on other variables"
    if layout.size > CHEAP_DENSE:
        fits_blocks = len(layout.indices(context.gaussian)) <= CHEAP_DENSE
        return LowRank() if fits_blocks else MeanField(), "a full covariance would be slow"
    if context.is_truncated and structure.scales and not context.gaussian:
        return Conditional(), "truncation ties a location to a scale along a curve"
    return FullRank(), "a full covariance is cheap at this size"
