"""A robust loss that needs no normalising constant."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.graph.distributions import atoms, is_discrete, kind
from pymc_gvi.graph.observation import Observation
from pymc_gvi.losses.base import Loss, Weight
from pymc_gvi.losses.quadrature import Quadrature
from pymc_gvi.numerics.execute.rewrites import split_checks


@dataclass(frozen=True)
class ScoreMatchingLoss(Loss):
    r"""Weighted score matching (Hyvärinen, 2005; Barp et al., 2019).

    .. math:: \ell(u) = h(u)\,s(u)^2 + 2\,\frac{d}{du}\big[h(u)\,s(u)\big],
        \qquad s = \frac{d}{du}\log p(u), \qquad
        h(u) = \left(1 + \frac{(u-c)^2}{(\text{width}\cdot m)^2}\right)^{-2}

    :math:`u` is the response, on the log or logit scale if it is bounded; :math:`h` then has a
    second such factor, on the response's own scale. :math:`c` is each
    row's fitted centre and :math:`m` the robust spread about it; both follow the fit, and are
    held fixed within it. The likelihood's normaliser drops out, so it may be left out of a
    ``CustomDist``.

    Parameters
    ----------
    width
        The distance, in robust standard deviations, at which a row's weight falls to a quarter.
    weight
        Multiplies the loss.
    """

    width: float = 3.0
    weight: Weight = "auto"

    def __post_init__(self) -> None:
        check_number("width", self.width)
        super().__post_init__()

    def rows(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        rv, value = observation.rv, observation.value
        if is_discrete(rv) or atoms(rv) or observation.logp.ndim != value.ndim:
            raise GVIError(
                f"ScoreMatchingLoss needs a smooth density of one number, but {observation.name!r} "
                f"is a {kind(rv)}. Give it BetaLoss or GammaLoss."
            )
        domain, centre = Quadrature(observation).centre()
        free = domain.forward(value)
        weight = self._weight(observation, free, centre)
        if not domain.is_real_line:
            # The log scale makes a large outlier look near, though its score is huge.
            weight *= self._weight(observation, value, domain.backward(centre))
        stretch = pt.exp(domain.log_jacobian(free))

        def derivative(rows: Variable) -> Variable:
            ones = {rows: pt.ones(observation.data.shape)}
            return pt.grad(None, value, known_grads=ones) * stretch

        (logp,), conditions = split_checks([observation.logp])
        score = derivative(logp + domain.log_jacobian(free))
        loss = weight * score**2 + 2 * derivative(weight * score)
        return {"loss": check_parameters(loss, *conditions), "weight": weight}

    def _weight(self, observation: Observation, x: Variable, centre: Variable) -> Variable:
        (positions,), (centres,) = observation.freeze([x, centre])
        spread = 1.4826 * np.median(np.abs(positions - centres)[observation.typical_rows]) or 1.0
        return 1 / (1 + ((x - centres) / (self.width * spread)) ** 2) ** 2
