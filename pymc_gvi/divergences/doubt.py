"""KL to a prior that may be wrong."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.divergences.base import Divergence
from pymc_gvi.divergences.block import BlockPrior, Factor
from pymc_gvi.divergences.marginal import Dual, Marginal
from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import Prior
from pymc_gvi.graph.structure.effects import prior_form
from pymc_gvi.numerics.execute.rewrites import unchecked

#: The wide prior's scale, in the prior's sds.
WIDTH = 5.0
#: On a log or logit scale, its tails are tapered off about this far beyond that. A Cauchy's would
#: hold mass where a scale rounds to zero.
REACH = 8.0


@dataclass(frozen=True)
class Doubt(Divergence):
    r"""KL to :math:`(1 - c)\,\pi + c\,\text{wide}`, so that a wrong prior gives way to the data.

    This is the robust mixture prior of Schmidli et al. (2014). The wide part is a Cauchy at the
    prior's centre with five times its sd, on the unconstrained scale. Independent entries of a
    variable are doubted one by one. The posterior is an ordinary one, so chains check it.

    Parameters
    ----------
    chance
        The probability c that a prior is wrong, before the data are seen.
    """

    chance: float = 0.1

    def __post_init__(self) -> None:
        check_number("The chance of Doubt", self.chance, below=1)

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        """It is the prior that changes, by :func:`mixture`."""
        return prior.kl(q)


def _given_parents(graph: ModelGraph, slot: Slot) -> tuple[Variable, Variable, bool]:
    """Return the centre and the sd of each entry, and whether the entries are independent."""
    form = prior_form(graph, slot)
    if form is None or form[2] is not None:
        raise GVIError(
            f"The prior of {slot.name!r} depends on other variables, in a form that Doubt cannot "
            "widen. Name the variables to doubt in a dict, or give it a Normal or a LogNormal."
        )
    centre, root = unchecked(graph.express(form[:2]))
    if root.ndim > len(slot.shape):
        return centre, pt.sqrt((root**2).sum(axis=-1)), False
    return centre, root, slot.size > 1 and graph.priors[slot.name].ndim == len(slot.shape)


def mixture(
    graph: ModelGraph, name: str, chances: np.ndarray, is_learnt: bool
) -> tuple[Variable, Variable]:
    """Return the log of each part of a variable's mixture: the right, and the wide.

    A prior that ``is_learnt`` from other variables is widened given those.
    """
    slot, right = graph.layout[name], graph.priors[name]
    if is_learnt:
        centre, sd, is_by_entry = _given_parents(graph, slot)
    else:
        factor = Factor(prior := Prior(graph, [name]))
        centre, sd = (x.reshape(slot.shape) for x in factor.centre_and_scale)
        is_by_entry = slot.size > 1 and prior.factorises and prior.is_normalised
        right = right if is_by_entry else right.sum() - factor.log_normaliser
    gaps, scale = slot.input - centre, WIDTH * pt.as_tensor(sd)
    wide = -pt.log(np.pi * scale) - pt.log1p((gaps / scale) ** 2)
    if graph.model.rvs_to_transforms[graph.free[name]] is not None:
        reach = np.sqrt(2) * (REACH + scale)
        wide -= (gaps / reach) ** 2 + pt.log(pt.erfcx(scale / reach))
    if not is_by_entry:
        if np.ptp(chances):
            raise GVIError(
                f"The prior ties the entries of {name!r} together, so they are doubted as one. "
                "Name the whole variable."
            )
        right, wide, chances = right.sum(), wide.sum(), chances.flat[0]
    with np.errstate(divide="ignore"):
        return right + np.log1p(-chances), wide + np.log(chances)
