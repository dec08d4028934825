"""The integral of a power of any likelihood, and data drawn from it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pytensor.graph import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.distributions import (
    CUSTOM,
    MIXTURES,
    atoms,
    has_trials,
    is_a,
    is_discrete,
    kind,
    parameters,
    spread_parts,
)
from pymc_gvi.graph.observation import Observation
from pymc_gvi.graph.rows import ALL_ROWS, RowIndex
from pymc_gvi.graph.term import Term
from pymc_gvi.losses.closed_forms import closed_form, closed_form_of_logs
from pymc_gvi.losses.domains import POSITIVE, REAL, UNIT, Domain, domain_of
from pymc_gvi.losses.quadrature import Quadrature, atom_masses
from pymc_gvi.losses.tables import numerical_integral
from pymc_gvi.numerics.execute.inspection import depends_on
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.random_kernels import sampler
from pymc_gvi.numerics.execute.rewrites import unchecked

#: A Binomial with at most this many trials is summed term by term.
MAX_TRIALS = 40
NO_DENSITY = tuple(x.rv_type for x in (pm.Flat, pm.HalfFlat, pm.ICAR, pm.DiracDelta))


def density_and_integral(
    observation: Observation, power: Variable, unit_free: bool
) -> tuple[Variable, Variable]:
    """Return each row's log density, and the log of the integral of that density's power.

    To be ``unit_free``, positive data are scored by their logs and shares by their logits. Beside
    the masses of a censored likelihood, any other density is taken per robust sd of the data.
    """
    rv, logp = observation.rv, observation.logp
    if isinstance(rv.owner.op, NO_DENSITY):
        raise GVIError(
            f"{observation.name!r} ({kind(rv)}) has no density that integrates to 1, which this "
            "loss needs. Give it a proper likelihood, or LogLoss()."
        )
    if not unit_free or is_discrete(rv):
        return logp, _log_integral(observation, rv, power)
    on_atom, free = on_atoms(observation), observation.data[observation.typical_rows]
    if atoms(rv):
        free = free[~observation.evaluate([on_atom])[0][0][observation.typical_rows]]
    scale = _scale(observation, free) if observation.is_tailored else REAL
    if not scale.is_real_line:
        stretch = scale.log_stretch(pt.switch(on_atom, 0.5, observation.value))
        stretch = stretch.sum(axis=-1) if is_a(rv, pm.Dirichlet) else stretch
        logp += pt.switch(on_atom, 0.0, stretch)
        return logp, _log_integral(observation, rv, power, scale=scale)
    if not atoms(rv):
        return logp, _log_integral(observation, rv, power)
    spread = 1.4826 * np.median(np.abs(free - np.median(free))) if free.size else 0.0
    log_unit = np.log(spread or 1.0)
    return logp + pt.switch(on_atom, 0.0, log_unit), _log_integral(observation, rv, power, log_unit)


def on_atoms(observation: Observation) -> Variable:
    """Say which values lie on a point that holds mass of its own."""
    on_atom = pt.constant(np.array(False))
    for atom in atoms(observation.rv):
        on_atom |= pt.eq(observation.value, atom)
    return on_atom


def _scale(observation: Observation, values: np.ndarray) -> Domain:
    """Return the domain by which to map the values onto the real line. A zero has no log."""
    rv, domain = observation.rv, REAL
    if is_a(rv, pm.Dirichlet):
        domain = POSITIVE
    elif observation.logp.ndim == observation.value.ndim and (values > 0).all():
        is_custom = isinstance(rv.owner.op, CUSTOM)
        if not is_custom:
            domain = domain_of(rv)
        elif closed_form(rv.owner.op, rv, pt.constant(1.0)) is None:
            domain = Quadrature(observation).support()
    is_inside = (values > 0).all() and (domain == POSITIVE or (values < 1).all())
    return domain if domain in (POSITIVE, UNIT) and is_inside else REAL


def _log_integral(
    observation: Observation,
    rv: Variable,
    power: Variable,
    log_unit: float = 0.0,
    scale: Domain = REAL,
) -> Variable:
    op, rule = rv.owner.op, closed_form if scale.is_real_line else closed_form_of_logs
    if (known := rule(op, rv, power)) is not None:
        return known
    if observation.logp.ndim != observation.value.ndim:
        return _by_fixed_draws(observation, power)
    if has_trials(rv):
        trials = parameters(rv)[0]
        is_fixed = not depends_on([trials], [slot.input for slot in observation.layout])
        if is_fixed and (most := observation.evaluate([trials])[0].max()) <= MAX_TRIALS:
            counts = np.arange(int(most) + 1).reshape(-1, *[1] * observation.value.ndim)
            return pt.log(pt.exp(power * pm.logp(rv, counts)).sum(axis=0))

    parts = spread_parts(rv) if isinstance(op, MIXTURES) and atoms(rv) else []
    if len(parts) == 1:
        ((share, part),) = parts
        total = power * pt.log(share) + _log_integral(observation, part, power, scale=scale)
    else:
        total = numerical_integral(observation, rv, power, scale)
    total += (power - 1) * log_unit
    masses = [pt.exp(power * mass) - pt.exp(power * shared) for _, mass, shared in atom_masses(rv)]
    return pt.log(pt.add(pt.exp(total), *masses)) if masses else total


def _by_fixed_draws(observation: Observation, power: Variable) -> Variable:
    """Importance sampling from the likelihood at the anchor, for vector-valued rows."""
    rv = observation.rv
    rows = int(np.prod(observation.evaluate([observation.logp])[0].shape))
    points = _draw(observation, int(max(2000 // rows, 64)))
    try:
        logp = pm.logp(rv, pt.constant(points))
    except NotImplementedError as error:
        raise GVIError(
            f"PyMC scores {observation.name!r} ({kind(rv)}) one value at a time, and this loss "
            "needs many at once. Give it LogLoss()."
        ) from error
    (proposal,) = observation.freeze([logp])[0]
    ratio = logp - proposal
    return pt.logsumexp(ratio + (power - 1) * logp, axis=0) - pt.logsumexp(ratio, axis=0)


def _draw(observation: Observation, count: int) -> np.ndarray:
    try:
        return observation.evaluate([observation.rv], count)[0].astype(observation.data.dtype)
    except NotImplementedError as error:
        raise GVIError(
            f"{observation.name!r} ({kind(observation.rv)}) has vector-valued rows and cannot be "
            "drawn from, which this loss needs. Give its CustomDist a random function."
        ) from error


class Replicates:
    """Draws whole data sets from an observation's likelihood, with the same noise every time."""

    def __init__(self, observation: Observation, rows: RowIndex) -> None:
        self._observation, self._rows = observation, rows
        op = observation.rv.owner.op
        is_plain = isinstance(op, RandomVariable) and not isinstance(op, CustomDistRV)
        self._grid: Program | None = None
        self._parameters: Term | None = None
        if is_plain and rows is not ALL_ROWS and not op.ndim_supp and not any(op.ndims_params):
            # The parameters of a few rows cost far less than draws of them all.
            zeros = pt.zeros(observation.data.shape)
            graphs = {str(i): x + zeros for i, x in enumerate(parameters(observation.rv))}
            layout, anchor = observation.layout, observation.anchor
            self._parameters = Term(graphs | {"loss": zeros}, layout, anchor, "numpy", observation)
        if not is_plain and observation.logp.ndim == observation.value.ndim:
            nodes = Quadrature(observation).nodes
            cells = [(nodes.points, nodes.measure * pt.exp(nodes.logp))]
            for atom, mass, shared in atom_masses(observation.rv):
                cells.append((atom, pt.exp(mass) - pt.exp(shared)))
            grid = unchecked([pt.as_tensor(part) for cell in cells for part in cell])
            self._grid = Program([slot.input for slot in observation.layout], grid)

    def __call__(self, theta: np.ndarray, count: int) -> np.ndarray:
        if (term := self._parameters) is None:
            values = self._whole(theta, count)
            return values if self._rows is ALL_ROWS else values[:, self._rows]
        node = self._observation.rv.owner
        found = term.pointwise(term.names[:-1], theta[None], rows=self._rows)
        dtypes = (x.dtype for x in node.op.dist_params(node))
        given = [x[0].astype(dtype) for x, dtype in zip(found, dtypes, strict=True)]
        return sampler(node.op)(np.random.default_rng(0), *given, (count, *given[0].shape))

    def _whole(self, theta: np.ndarray, count: int) -> np.ndarray:
        observation = self._observation.anchored_at(theta)
        if self._grid is None:
            return _draw(observation, count)
        shape = observation.data.shape
        parts = self._grid(*(x[0] for x in observation.layout.read(theta[None]).values()))
        parts = [np.broadcast_to(x, (len(x) if x.ndim > len(shape) else 1, *shape)) for x in parts]
        points, mass = np.concatenate(parts[::2]), np.nan_to_num(np.concatenate(parts[1::2]))
        cumulative = np.cumsum(mass, axis=0)
        uniforms = np.random.default_rng(0).random((count, *shape)) * cumulative[-1]
        chosen = np.stack([(cumulative < u).sum(axis=0) for u in uniforms])
        values = np.take_along_axis(points, chosen, axis=0)
        values = values.round() if is_discrete(observation.rv) else values
        return values.astype(observation.data.dtype)
