"""Sums and integrals over a likelihood's support, on nodes that follow each row's mass.

The support is cut into panels at set multiples of the row's spread about its centre. Each panel
gets a four-point Gauss rule: Legendre's for a density, and Gram's, its discrete twin, for counts.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.distributions import (
    CUSTOM,
    MIXTURES,
    atoms,
    base_of,
    components,
    is_a,
    is_discrete,
    is_truncated,
    kind,
    limits,
    location_and_scale,
    logp_between_atoms,
    parameters,
    unbounded,
)
from pymc_gvi.graph.observation import Observation
from pymc_gvi.losses.domains import COUNTS, POSITIVE, REAL, UNIT, Domain, domain_of
from pymc_gvi.numerics.execute.inspection import equals

_LIGHT_TAILS = [1.2, 2.6, 4.3, 7.0]
_COUNT_TAILS = [0.7, 1.5, 2.4, 3.6, 5.5, 9.0]
_LOW_COUNTS = np.r_[0.5, 4.0 ** np.arange(1, 13)]
_LOG_TAILS = [0.6, 1.3, 2.2, 3.4, 5.5, 10.0, 25.0]
_ANY_TAILS = [0.6, 1.3, 2.3, 3.8, 7.0, 16.0, 50.0, 250.0, 2000.0]


@dataclass(frozen=True)
class Nodes:
    """Points on a leading axis, with the log density there and the measure that each stands for."""

    points: Variable
    logp: Variable
    measure: Variable

    def on_scale(self, scale: Domain) -> "Nodes":
        """Return the nodes for the density of the log, or the logit, of the points."""
        if scale.is_real_line:
            return self
        stretch = pt.maximum(scale.log_stretch(self.points), -700.0)
        return Nodes(self.points, self.logp + stretch, self.measure * pt.exp(-stretch))

    def log_integral(self, power: Variable | float) -> Variable:
        peak = disconnected_grad(pt.maximum(self.logp.max(axis=0), -700.0))
        scaled = self.measure * pt.exp(power * (self.logp - peak))
        return pt.log(scaled.sum(axis=0) + 1e-300) + power * peak


class Quadrature:
    """Nodes for ``rv``, the likelihood of ``observation`` by default, that leave out its atoms.

    Each panel is cut into ``splits`` parts.
    """

    def __init__(
        self, observation: Observation, rv: Variable | None = None, splits: int = 1
    ) -> None:
        self._observation, self._splits = observation, splits
        rv = shared_by_rows(observation, observation.rv) if rv is None else rv
        self._rv = observation.rv if rv is None else rv

    @cached_property
    def nodes(self) -> Nodes:
        rv = self._rv
        domain, density = self._domain(rv), unbounded(rv)
        cuts = self._cuts(rv, domain, self._observation.value.ndim)
        if self._splits > 1:
            widths, splits = cuts[1:] - cuts[:-1], self._splits
            parts = [*(cuts[:-1] + widths * i / splits for i in range(splits)), cuts[-1:]]
            if is_a(density, pm.NegativeBinomial):
                # With a small size, the power's mass lies at low counts, far below the mean.
                low = domain.forward(_LOW_COUNTS.reshape(-1, *[1] * (cuts.ndim - 1)))
                parts.append(pt.clip(low, cuts[:1] if limits(rv) else -np.inf, cuts[-1:]))
            cuts = pt.sort(pt.concatenate(parts), axis=0)
        nodes = _nodes(density, domain, cuts, guard=not _is_tame(rv), is_cut=bool(limits(rv)))
        if not is_truncated(rv):
            return nodes
        # Far in a tail, the density underflows at every node until its peak is taken out.
        nodes = replace(nodes, logp=nodes.logp - disconnected_grad(nodes.logp.max(axis=0)))
        return replace(nodes, logp=nodes.logp - nodes.log_integral(1.0))

    def support(self) -> Domain:
        """Return the support of a CustomDist, which is the real line unless it cannot be."""
        return self._domain(self._rv) if self._is_cut_at_zero(self._rv) else REAL

    def centre(self) -> tuple[Domain, Variable]:
        """Return the support and the centre of mass in it. The density need not be normalised."""
        rv = self._rv
        if isinstance(rv.owner.op, CUSTOM):
            domain = self._candidates(rv)[-1] if self._is_cut_at_zero(rv) else REAL
            return domain, self._locate(rv, domain, self._observation.value.ndim)[0]
        domain = self._domain(rv)
        if limits(rv) and limits(rv)[0] is not None:  # type: ignore[index]
            domain = Domain(*limits(rv))  # type: ignore[misc]
        elif limits(rv):
            raise GVIError(
                f"ScoreMatchingLoss cannot handle {self._observation.name!r}, which is truncated "
                "from above only. Give it a lower bound too, or use BetaLoss."
            )
        return domain, _moments(self.nodes, domain)[0]

    @property
    def _typical(self) -> np.ndarray:
        return self._observation.data[self._observation.typical_rows]

    def _is_cut_at_zero(self, rv: Variable) -> bool:
        """Say whether a density of positive data is undefined, or grows, far below zero."""
        data = self._typical
        below = pt.full(self._observation.data.shape, -1e3 * np.abs(data).max())
        far, near = self._observation.evaluate([pm.logp(rv, below), pm.logp(rv, below * 1e-9)])
        return bool(data.min() > 0 and not np.all(np.isfinite(near) & (far < near)))

    def _candidates(self, rv: Variable) -> list[Domain]:
        data = self._typical
        if is_discrete(rv):
            return [COUNTS, REAL] if data.min() >= 0 else [REAL]
        return [REAL, POSITIVE, UNIT][: 1 + (data.min() >= 0) * (1 + (data.max() <= 1))]

    def _domain(self, rv: Variable) -> Domain:
        """Return the support. That of a CustomDist is the one on which it integrates to 1."""
        inner = unbounded(rv)
        if not isinstance(inner.owner.op, CUSTOM):
            return domain_of(rv)
        errors = {}
        for domain in self._candidates(inner):
            cuts = self._leaf_cuts(inner, domain, self._observation.value.ndim)
            (mass,) = self._observation.evaluate([_nodes(inner, domain, cuts).log_integral(1.0)])
            errors[domain] = np.nan_to_num(np.abs(mass).max(), nan=np.inf)
        best = min(errors, key=errors.__getitem__)
        if errors[best] > 0.05:
            raise GVIError(
                f"The density of {self._observation.name!r} ({kind(rv)}) does not integrate to 1 "
                "on the real line, the positive half or the unit interval, so the integral of its "
                "power is unknown. Normalise its logp, add a rule with register_power_integral, "
                "or use ScoreMatchingLoss, which needs no normaliser."
            )
        return best

    def _cuts(self, rv: Variable, domain: Domain, ndim: int) -> Variable:
        """Return the sorted ends of the panels on a leading axis, in ``domain``'s coordinates."""
        if bounds := limits(rv):
            # A count that has lost only its zeros, as in a hurdle model, still lies where it did.
            is_hurdle = is_discrete(rv) and bounds[1] is None and equals(bounds[0], 1)
            if is_truncated(rv) and not is_hurdle:
                cuts = self._leaf_cuts(rv, domain, ndim)
            else:
                cuts = self._cuts(base_of(rv), domain, ndim)
            return _clip(cuts, domain, bounds, (0.5 - is_truncated(rv)) * is_discrete(rv))
        if not isinstance(rv.owner.op, MIXTURES):
            return self._leaf_cuts(rv, domain, ndim)
        parts = []
        for part in components(rv):
            if is_a(part, pm.DiracDelta):
                continue
            own, is_stack = self._domain(part), len(components(rv)) == 1
            cuts = self._cuts(part, own, ndim + is_stack)
            if own != domain:
                cuts = domain.representable(domain.forward(own.backward(cuts)))
            if is_stack:
                (count,) = self._observation.evaluate([part.shape[-1]])[0]
                last = (cuts.type.shape[-1] or count) - 1
                parts += [cuts[..., min(i, last)] for i in range(count)]
            else:
                parts.append(cuts)
        zeros = sum(pt.zeros_like(part[:1]) for part in parts)
        cuts = pt.concatenate([part + zeros for part in parts])
        return disconnected_grad(pt.sort(cuts, axis=0)) if parts[1:] else cuts

    def _leaf_cuts(self, rv: Variable, domain: Domain, ndim: int) -> Variable:
        spread = _known_spread(rv) or self._locate(rv, domain, ndim)
        return _ladder(rv, domain, *spread, ndim)

    def _locate(self, rv: Variable, domain: Domain, ndim: int) -> tuple[Variable, Variable]:
        """Find the centre and spread by integrating on nodes around a guess, a few times over."""
        data, typical, bounds = self._observation.data, self._typical, limits(rv)
        guess = _known_spread(base_of(rv)) if bounds else None
        passes = 1 if guess else 3
        inner = base_of(rv) if bounds else rv  # The moments need no normaliser.
        if guess is None:
            shared = all(all(x.type.broadcastable) for x in parameters(inner))
            if not isinstance(inner.owner.op, CUSTOM):
                point = pt.cast(support_point(inner), "float64")
                point = point.ravel()[0] if shared else point
            else:
                point = pt.constant(np.median(typical) if shared else data.astype(float))
                point = pt.shape_padright(point, ndim - data.ndim) if point.ndim else point
            width = np.median(np.abs(typical - np.median(typical))) if domain == REAL else 1.0
            ends = np.array([-1e300 if domain == REAL else -30, 1e300])
            guess = pt.clip(domain.forward(point), *ends), width or 1.0
        centre, scale = guess
        if bounds:
            centre = _clip(centre, domain, bounds, -0.5 * is_discrete(rv))
        for _ in range(passes + bool(bounds)):
            cuts = _ladder(rv, domain, centre, scale, ndim)
            if bounds:
                cuts = _clip(cuts, domain, bounds, -0.5 * is_discrete(rv))
            nodes = _nodes(inner, domain, cuts, guard=False, is_cut=bool(bounds))
            centre, scale = _moments(nodes, domain)
        return centre, scale


def _known_spread(rv: Variable) -> tuple[Variable, Variable] | None:
    """Return a rough centre and spread, in the coordinates of the distribution's own domain."""
    if known := location_and_scale(rv):
        return known
    if is_a(rv, pm.LogNormal):
        return parameters(rv)[0], parameters(rv)[1]
    if is_a(rv, pm.Weibull):
        shape, scale = parameters(rv)
        return pt.log(scale) - 0.3 / shape, 1.2 / shape
    if is_a(rv, pm.Gamma):
        shape, scale = parameters(rv)
        return pt.log(shape * scale) - 0.3 / shape, pt.sqrt(1 / shape + 0.5 / shape**2)
    if is_a(rv, pm.Exponential):
        return pt.log(parameters(rv)[0]) - 0.3, pt.constant(1.2)
    if is_a(rv, pm.Poisson):
        (mean,) = parameters(rv)
        return pt.log(mean + 0.5), 1 / pt.sqrt(mean + 2)
    if is_a(rv, pm.NegativeBinomial):
        size, p = parameters(rv)
        mean = size * (1 - p) / p
        return pt.log(mean + 0.5), pt.sqrt(1 / (mean + 2) + pt.log1p(1 / size))
    if is_a(rv, pm.Binomial):
        trials, p = parameters(rv)
        variance = trials * p * (1 - p)
        return pm.math.logit((trials * p + 0.5) / (trials + 1)), 1 / pt.sqrt(variance + 1)
    return None


def _is_tame(rv: Variable) -> bool:
    """Say whether the log density and its gradient are sure to be finite at every node."""
    if limits(rv):
        return _is_tame(base_of(rv))
    if isinstance(rv.owner.op, MIXTURES):
        return all(_is_tame(part) for part in components(rv))
    tame = (pm.Normal, pm.StudentT, pm.LogNormal, pm.Poisson, pm.NegativeBinomial, pm.Binomial)
    return any(is_a(rv, family) for family in tame)


def _ladder(
    rv: Variable, domain: Domain, centre: Variable, scale: Variable | float, ndim: int
) -> Variable:
    if is_a(rv, pm.Normal) or is_a(rv, pm.LogNormal):
        rungs = _LIGHT_TAILS
    elif is_discrete(rv):
        rungs = _COUNT_TAILS
    else:
        rungs = _ANY_TAILS if domain.is_real_line else _LOG_TAILS
    steps = np.array([*np.negative(rungs[::-1]), 0.0, *rungs]).reshape(-1, *[1] * ndim)
    return domain.representable(disconnected_grad(centre + scale * steps))


def _clip(cuts: Variable, domain: Domain, bounds: tuple, margin: float) -> Variable:
    lower, upper = bounds
    if lower is not None:
        cuts = pt.maximum(cuts, domain.forward(lower + margin))
    if upper is not None:
        cuts = pt.minimum(cuts, domain.forward(upper - margin))
    return domain.representable(cuts)


def _nodes(
    rv: Variable, domain: Domain, cuts: Variable, guard: bool = True, is_cut: bool = False
) -> Nodes:
    discrete = is_discrete(rv)
    if discrete:
        cuts = disconnected_grad(pt.floor(domain.backward(cuts) + 1e-6) + 0.5)
        if domain.lower is not None and not limits(rv) and not is_cut:
            # Reach the ends of the support, where a count's mass may pile up.
            cuts = pt.set_subtensor(cuts[:1], pt.zeros_like(cuts[:1]) + domain.lower)
            if domain.upper is not None:
                cuts = pt.set_subtensor(cuts[-1:], pt.zeros_like(cuts[:1]) + domain.upper)
    middle, length = (cuts[1:] + cuts[:-1]) / 2, cuts[1:] - cuts[:-1]
    # The recurrence of the orthogonal polynomials gives the four nodes and their weights.
    b1, b2, b3 = (
        k**2 * pt.maximum(length**2 - k**2, 0.0) / (16 * k**2 - 4)
        if discrete
        else k**2 / (16 * k**2 - 4)
        for k in (1.0, 2.0, 3.0)
    )
    half = (b1 + b2 + b3) / 2
    gap = (half**2 - b1 * b3) ** 0.5
    inner, outer = abs(half - gap), half + gap
    share = (b1 - inner) / (4 * gap + 1e-300)
    unit = 1.0 if discrete else length
    offsets = [-(outer**0.5), -(inner**0.5), inner**0.5, outer**0.5]
    points = pt.concatenate([middle + unit * offset for offset in offsets])
    measure = pt.concatenate([length * x for x in (share, 0.5 - share, 0.5 - share, share)])
    if not discrete:
        points, measure = domain.backward(points), measure * pt.exp(domain.log_jacobian(points))

    logp = logp_between_atoms(rv, points)
    if not guard:
        return Nodes(points, logp, measure)
    # Far in a tail the slope overflows, and zero times infinity would spoil the gradient.
    logp = pt.switch(pt.isnan(logp) | (measure <= 0), -np.inf, logp)
    counts = logp > logp.max(axis=0) - 200
    fallback = disconnected_grad(pt.switch(counts, points, -np.inf).max(axis=0))
    points = pt.switch(counts, points, fallback)
    return Nodes(points, logp_between_atoms(rv, points), measure * counts)


def _moments(nodes: Nodes, domain: Domain) -> tuple[Variable, Variable]:
    """Return the centre and a spread, which exists for heavy tails too."""
    logp = pt.switch(pt.isnan(nodes.logp) | (nodes.measure <= 0), -np.inf, nodes.logp)
    density = pt.exp(logp - logp.max(axis=0))
    u = domain.representable(domain.forward(nodes.points))
    width = nodes.measure / pt.exp(domain.log_jacobian(u))
    # Weighting by the squared density of u tames the tails.
    weights = (nodes.measure * density) ** 2 / (width + 1e-300)
    weights = weights / weights.sum(axis=0)
    centre = (weights * u).sum(axis=0)
    variance = (weights * ((u - centre) ** 2 + width**2 / 12)).sum(axis=0)
    return centre, pt.sqrt(2 * variance)


def atom_masses(rv: Variable) -> list[tuple[Variable, Variable, Variable | float]]:
    """Return each atom of ``rv`` with its log mass, and the log of the part that the nodes hold."""
    masses = []
    for atom in atoms(rv):
        absent = pt.isinf(atom)  # an infinite bound holds no mass
        mass = pt.switch(absent, -np.inf, pm.logp(rv, pt.switch(absent, 1.0, atom)))
        is_shared = isinstance(rv.owner.op, MIXTURES) and is_discrete(rv)
        masses.append((atom, mass, logp_between_atoms(rv, atom) if is_shared else -np.inf))
    return masses


def shared_by_rows(observation: Observation, rv: Variable) -> Variable | None:
    """Return the likelihood of one row, if every row has the same parameters."""
    lengths, values = set(observation.data.shape) - {1}, observation.evaluate(parameters(rv))
    if isinstance(rv.owner.op, CUSTOM) or any(lengths & set(x.shape[1:]) for x in values):
        return None
    return change_dist_size(rv, (1,) * rv.ndim)
