"""The support of a distribution, and a map of it onto the real line."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob import transforms
from pytensor.graph import Variable

from pymc_gvi.compat import default_transform
from pymc_gvi.graph.distributions import (
    MIXTURES,
    base_of,
    components,
    has_trials,
    is_a,
    is_discrete,
    limits,
    parameters,
)

Bound: TypeAlias = Variable | float | None


@dataclass(frozen=True)
class Domain:
    """An interval. For counts, its ends lie half a unit beyond the first and the last."""

    lower: Bound = None
    upper: Bound = None

    @property
    def is_real_line(self) -> bool:
        return self.lower is None

    def forward(self, x: Variable) -> Variable:
        if self.lower is None:
            return x
        if self.upper is None:
            return pt.log(pt.maximum(x - self.lower, 0.0))
        return pm.math.logit(pt.clip((x - self.lower) / (self.upper - self.lower), 0.0, 1.0))

    def backward(self, u: Variable) -> Variable:
        if self.lower is None:
            return u
        if self.upper is None:
            return self.lower + pt.exp(u)
        return self.lower + (self.upper - self.lower) * pt.sigmoid(u)

    def log_jacobian(self, u: Variable) -> Variable:
        if self.lower is None:
            return pt.zeros_like(u)
        if self.upper is None:
            return u
        return pt.log(self.upper - self.lower) - pt.softplus(u) - pt.softplus(-u)

    def log_stretch(self, x: Variable) -> Variable:
        """Return what the log density of ``x`` gains on the real line."""
        if self.lower is None:
            return pt.zeros_like(x)
        if self.upper is None:
            return pt.log(x - self.lower)
        return pt.log((x - self.lower) * (self.upper - x) / (self.upper - self.lower))

    def representable(self, u: Variable) -> Variable:
        """Keep ``u`` where its image can be told from the ends of the interval."""
        if self.lower is None:
            return u
        from_zero = isinstance(self.lower, float) and self.lower == 0
        return pt.clip(u, -300.0 if from_zero else -30.0, 300.0 if self.upper is None else 30.0)


REAL, POSITIVE, UNIT, COUNTS = Domain(), Domain(0.0), Domain(0.0, 1.0), Domain(-0.5)


def domain_of(rv: Variable) -> Domain:
    """Return the support of one of PyMC's own distributions, before censoring or truncation."""
    op = rv.owner.op
    if limits(rv):
        return domain_of(base_of(rv))
    if isinstance(op, MIXTURES):
        parts = [domain_of(x) for x in components(rv) if not is_a(x, pm.DiracDelta)]
        if all(part == parts[0] for part in parts):
            return parts[0]
        if is_discrete(rv):
            return COUNTS
        return POSITIVE if all(part in (POSITIVE, UNIT) for part in parts) else REAL
    if is_discrete(rv):
        if has_trials(rv):
            return Domain(-0.5, parameters(rv)[0] + 0.5)
        if is_a(rv, pm.DiscreteUniform):
            return Domain(parameters(rv)[0] - 0.5, parameters(rv)[1] + 0.5)
        return COUNTS
    transform = default_transform(op, rv)
    if isinstance(transform, transforms.IntervalTransform):
        return Domain(*transform.args_fn(*rv.owner.inputs))
    return {
        transforms.LogTransform: POSITIVE,
        transforms.LogOddsTransform: UNIT,
        transforms.CircularTransform: Domain(-np.pi, np.pi),
    }.get(type(transform), REAL)
