"""KL to a prior that may be wrong."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import special

from pymc_gvi.divergences.base import Divergence
from pymc_gvi.divergences.block import BlockPrior, Factor
from pymc_gvi.divergences.marginal import Dual, Marginal
from pymc_gvi.errors import check_number
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import Prior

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
        """It is the prior that changes, by :meth:`parts`."""
        return prior.kl(q)

    def parts(self, graph: ModelGraph, name: str) -> tuple[Variable, Variable]:
        """Return the log of each part of a variable's mixture: the right, and the wide."""
        slot, factor = graph.layout[name], Factor(prior := Prior(graph, [name]))
        centre, sd = (x.reshape(slot.shape) for x in factor.centre_and_scale)
        gaps, scale = slot.input - centre, WIDTH * sd
        wide = -np.log(np.pi * scale) - pt.log1p((gaps / scale) ** 2)
        if graph.model.rvs_to_transforms[graph.free[name]] is not None:
            reach = np.sqrt(2) * (REACH + scale)
            wide -= (gaps / reach) ** 2 + np.log(special.erfcx(scale / reach))
        right = graph.priors[name]
        if slot.size == 1 or not (prior.factorises and prior.is_normalised):
            right, wide = right.sum() - factor.log_normaliser, wide.sum()
        return right + np.log1p(-self.chance), wide + np.log(self.chance)
