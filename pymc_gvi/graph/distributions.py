"""Facts about PyMC's distributions that the layout and the losses need."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pymc.pytensorf import constant_fold
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, Constant, Variable, ancestors
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import SpecifyShape

from pymc_gvi.compat import HurdleRV
from pymc_gvi.numerics.execute.inspection import bare, is_elementwise, is_op

MIXTURES = (MixtureRV, HurdleRV)
CUSTOM = (CustomDistRV, CustomSymbolicDistRV)

#: Families on the real line, with the places of the location and the scale in their parameters.
LOCATION_SCALE = {
    pm.Normal.rv_type: (0, 1),
    pm.StudentT.rv_type: (1, 2),
    pm.Cauchy.rv_type: (0, 1),
    pm.Laplace.rv_type: (0, 1),
    pm.Logistic.rv_type: (0, 1),
    pm.Gumbel.rv_type: (0, 1),
    pm.Moyal.rv_type: (0, 1),
    pm.SkewNormal.rv_type: (0, 1),
}


def is_distribution(variable: Variable) -> bool:
    """Say whether it is one random variable, and no expression of some."""
    return is_op(variable, RandomVariable | pm.SymbolicRandomVariable)


def kind(rv: Variable) -> str:
    """Name the distribution, for a message."""
    return type(rv.owner.op).__name__.removesuffix("RV").lstrip("_")


def as_distribution(variable: Variable) -> Variable:
    """Look through the views and transposes that ``pm.observe`` and ``pymc.dims`` put around it."""
    op = variable.owner.op
    if is_a(variable, pm.Interpolated):  # Its density reads its points from constants.
        points = constant_fold(op.dist_params(variable.owner))
        return op.make_node(*variable.owner.inputs[:2], *points).default_output()
    if is_elementwise(variable, (ps.Clip, ps.Maximum, ps.Minimum)):  # as pymc.dims.Censored is
        return _as_censored(variable)
    if not isinstance(op, TypeCastingOp | SpecifyShape | DimShuffle):
        return variable
    inner = as_distribution(variable.owner.inputs[0])
    if not isinstance(op, DimShuffle):
        return inner
    node = inner.owner
    if not isinstance(node.op, RandomVariable) or node.op.ndim_supp:
        return op(inner)
    values = [
        x.dimshuffle(*op.new_order, *range(inner.ndim, x.ndim)) for x in node.op.dist_params(node)
    ]
    return node.op.make_node(node.inputs[0], variable.shape, *values).default_output()


def _as_censored(variable: Variable) -> Variable:
    inner, *bounds = variable.owner.inputs
    base = as_distribution(inner) if inner.owner else inner
    if not is_distribution(base):
        return variable
    # A missing bound is written as the variable itself.
    limits = [
        None if any(isinstance(y.type, RandomType) for y in ancestors([x])) else x for x in bounds
    ]
    if is_elementwise(variable, ps.Minimum):
        return pm.Censored.dist(base, None, *limits)
    return pm.Censored.dist(base, limits[0], limits[1] if limits[1:] else None)


def is_discrete(rv: Variable) -> bool:
    """A censored, truncated or mixed count may be a float, so its parts are asked."""
    if isinstance(rv.owner.op, CensoredRV | TruncatedRV):
        return is_discrete(base_of(rv))
    if isinstance(rv.owner.op, MIXTURES) and (parts := spread_parts(rv)):
        return all(is_discrete(part) for _, part in parts)
    return not rv.dtype.startswith("float")


def is_a(rv: Variable, distribution: type) -> bool:
    return isinstance(rv.owner.op, distribution.rv_type)  # type: ignore[attr-defined]


def parameters(rv: Variable) -> tuple[Variable, ...]:
    """Return the parameters in the Op's order, as floats."""
    op = rv.owner.op
    if isinstance(op, TruncatedRV):
        inputs = [*parameters(base_of(rv)), *rv.owner.inputs[-2:]]
    elif isinstance(op, MIXTURES):
        inputs = [weights_of(rv), *(x for part in components(rv) for x in parameters(part))]
    elif isinstance(op, CensoredRV):
        inputs = [*parameters(base_of(rv)), *rv.owner.inputs[1:]]
    else:
        inputs = op.dist_params(rv.owner)
    return tuple(pt.cast(x, "float64") for x in inputs if isinstance(x.type, TensorType))


def location_and_scale(rv: Variable) -> tuple[Variable, Variable] | None:
    places = LOCATION_SCALE.get(type(rv.owner.op))
    return places and (parameters(rv)[places[0]], parameters(rv)[places[1]])


def weights_of(mixture: Variable) -> Variable:
    return mixture.owner.inputs[1]


def components(mixture: Variable) -> list[Variable]:
    """Return a mixture's components. A single one carries them all on its last batch axis."""
    return mixture.owner.inputs[2:]


def spread_parts(mixture: Variable) -> list[tuple[Variable, Variable]]:
    """Return the weight and the distribution of each component that is not one point."""
    parts = enumerate(components(mixture))
    return [(weights_of(mixture)[..., i], x) for i, x in parts if not is_a(x, pm.DiracDelta)]


def logp_between_atoms(rv: Variable, points: Variable) -> Variable:
    """Return the log density without a mixture's point masses."""
    if not isinstance(rv.owner.op, MIXTURES) or not atoms(rv):
        return pm.logp(rv, points)
    logps = [pt.log(weight) + pm.logp(part, points) for weight, part in spread_parts(rv)]
    return reduce(pt.logaddexp, logps)


def base_of(rv: Variable) -> Variable:
    """Return the distribution that was censored or truncated."""
    op = rv.owner.op
    if isinstance(op, CensoredRV):
        return rv.owner.inputs[0]
    if isinstance(op, TruncatedRV):
        return op.base_rv_op.make_node(*rv.owner.inputs[:-2]).default_output()
    return pm.Normal.dist(*parameters(rv)[:2])


def unbounded(rv: Variable) -> Variable:
    """Return a distribution as it is before any censoring or truncation."""
    return base_of(rv) if limits(rv) else rv


def is_truncated(rv: Variable | None) -> bool:
    return rv is not None and isinstance(rv.owner.op, TruncatedRV | pm.TruncatedNormal.rv_type)


def limits(rv: Variable) -> tuple[Variable | None, Variable | None] | None:
    """Return the bounds of a censored or truncated variable, with None for an absent one."""
    if not isinstance(rv.owner.op, CensoredRV | TruncatedRV | pm.TruncatedNormal.rv_type):
        return None
    lower, upper = (
        None if _is_infinite(x) else pt.cast(x, "float64") for x in rv.owner.inputs[-2:]
    )
    return lower, upper


def atoms(rv: Variable) -> list[Variable]:
    """Return the points that hold mass of their own, beside a density or the other counts."""
    if isinstance(rv.owner.op, CensoredRV):
        return [bound for bound in limits(rv) or () if bound is not None]
    if isinstance(rv.owner.op, MIXTURES):
        return [parameters(part)[0] for part in components(rv) if is_a(part, pm.DiracDelta)]
    return []


def _is_infinite(bound: Variable) -> bool:
    return isinstance(constant := bare(bound), Constant) and bool(np.isinf(constant.data).all())


def is_label(rv: Variable | None) -> bool:
    """Say whether each value is one of some classes."""
    return rv is not None and (is_a(rv, pm.Bernoulli) or is_a(rv, pm.Categorical))


def with_parameters(rv: Variable, values: Sequence[Variable | None]) -> Variable:
    """Invert :func:`parameters` for all but mixtures. The shape follows from the values."""
    op = rv.owner.op
    if limits(rv):
        base = with_parameters(base_of(rv), values[:-2])
        if not isinstance(op, TruncatedRV):
            bounded = pm.Censored if isinstance(op, CensoredRV) else pm.Truncated
            return bounded.dist(base, *values[-2:])
        # PyMC is slow to build the sampler of a truncated variable, so this one cannot be drawn.
        bounds = zip(values[-2:], (-np.inf, np.inf), strict=True)
        ends = (pt.as_tensor(absent if x is None else x) for x, absent in bounds)
        return Apply(op, [*base.owner.inputs, *ends], [base.type()]).outputs[0]
    if isinstance(op, RandomVariable):
        return op.make_node(rv.owner.inputs[0], None, *values).default_output()
    return op.rv_op(*values)


def has_trials(rv: Variable) -> bool:
    """Say whether it counts successes, in as many trials as its first parameter says."""
    return is_a(rv, pm.Binomial) or is_a(rv, pm.BetaBinomial)
