"""Lower the power of a loss on labels, by as much as the fit is unsure of their logits.

A label can be shown wrong only by a logit that the other rows have settled. Otherwise the loss
gains by giving up the hard rows and inflating the coefficients.
"""

import numpy as np

from pymc_gvi.graph.distributions import is_label
from pymc_gvi.inference.objective.target import Target

#: The posterior variance of a typical logit at which the power goes half of the way to 1.
HALVING_VARIANCE = 0.25
MILDEST = 1.01


def softened(target: Target, draws: np.ndarray) -> Target:
    """``draws`` come from the log-loss fit."""
    powers = {}
    for name, scored in target.data.items():
        if scored.takes_anchor and is_label(scored.observation.distribution):
            rows = scored.rule.sample.written_out()
            (logps,) = scored.pointwise(["logp"], target.complete(draws), rows)
            # A log density varies by the logit's variance times the label's information.
            variance = logps.var(axis=0).sum() / (-np.expm1(logps).mean(axis=0).sum() / 2)
            excess = (scored.loss.power - 1) / (1 + (variance / HALVING_VARIANCE) ** 2)
            power = max(round(1 + np.nan_to_num(excess), 2), MILDEST)
            if power < scored.loss.power - 0.01:
                powers[name] = float(power)
    return target.at_powers(powers)
