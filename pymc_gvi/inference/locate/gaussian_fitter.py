"""Take one start to its optimum: a Gaussian under KL, on few draws."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from pymc_gvi.graph.term import SLOW_OP
from pymc_gvi.inference.locate.fitter import (
    AT_REST,
    FEW_STEPS,
    MAX_STEPS,
    Descent,
    Fitter,
    Optimum,
    Step,
)
from pymc_gvi.inference.locate.starts import first_point, held_scales
from pymc_gvi.inference.objective.fence import Fence
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.numerics.solvers.centring import Centring
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.numerics.solvers.newton import newton

#: The natural gradient, in standard errors, at which Newton's method stops. A Gaussian creeps
#: along a hierarchy's valleys and is far from the final fit anyway, so there it stops sooner.
TOLERANCE, HIERARCHY_TOLERANCE = 0.05, 0.3
#: The steps after which weights and centring are renewed.
STEPS_PER_ROUND = 6
#: A robust loss's power is raised by about this much at a time, in at most this many stages.
POWER_STEP, MAX_POWER_STAGES = 0.3, 4
#: The log ratio within which an automatic weight has settled.
WEIGHT_TOLERANCE = 0.02
#: The widths that are tried for the first guess.
FIRST_SDS = (0.5, 0.02, 1e-3, 1e-6)
#: Elements computed per step, above which a step is too dear to spend on a precaution.
DEAR_STEP = 2e7


class GaussianFitter(Fitter):
    """Newton's method on one set of draws, so that the values of all starts can be compared."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.problem, pattern = problem, problem.family.pilot
        self._tolerance = HIERARCHY_TOLERANCE if problem.structure.effects else TOLERANCE
        is_dear = any(x.cost() >= SLOW_OP > len(x.rows) * 1000 for x in problem.plain.data.values())
        self._noise = pattern.noise(rng, 0 if is_dear else 32)
        self._scales, self._rng = problem.family.pilot_scales, rng
        centred = [x for x in problem.structure.effects if problem.structure.involves[x]]
        # Under a product, the looser factor would grow without end at the other's expense.
        is_loosened = centred and not problem.structure.has_products
        self._loose = problem.prior(tempered=centred) if is_loosened else None

    def centring(self, q: Gaussian) -> Centring:
        return Centring(q, self._scales)

    def draws(self, q: Gaussian) -> np.ndarray:
        return self.centring(q).draws(self._noise)

    def value(self, target: Target, q: Gaussian) -> float:
        return float(target.energy(self.draws(q), False)[0].mean() - q.entropy)

    def fence(self, target: Target, q: Gaussian, normal: np.ndarray) -> Fence | None:
        return Fence.across(target.energy, self.centring(q), normal)

    def cost(self, target: Target) -> int:
        """Return the number of elements computed in a step."""
        return target.cost * len(self._noise) + len(self.problem.family.pilot.core) ** 3

    def settle(
        self, target: Target, q: Gaussian, known: Sequence[Optimum] = (), steps: int = MAX_STEPS
    ) -> Descent:
        last, stalls, is_at_rest = None, 0, False
        while steps > 0 and stalls < 2:
            reweighted, change = target.reweighted(self.draws(q))
            is_steady = change < WEIGHT_TOLERANCE
            if last and is_steady and (last.error < self._tolerance or is_at_rest):
                return Optimum(target, q, last.value, settled=True)
            target, taken, centring = reweighted, 0, self.centring(q)
            energy = centring.energy(target.energy)
            iterates = newton(energy, centring.q, self._noise, self._tolerance)
            for iterate in islice(iterates, STEPS_PER_ROUND):
                last, taken = replace(iterate, q=centring.tangent(iterate.q)), taken + 1
                yield Step(target, last.q, last.value)
                for optimum in known:
                    # By the narrower sds, or a fit that straddles two modes would absorb both.
                    sds = np.minimum(last.q.sd, optimum.q.sd)
                    gaps = np.abs(last.q.mean - optimum.q.mean) / sds
                    if last.error < 1 and gaps.max(initial=0) < 1:
                        return optimum
            assert last is not None
            # Where the posterior is skewed, further steps would only fit these few draws.
            moves = np.abs([(last.q.mean - q.mean) / q.sd, np.log(last.q.sd / q.sd)])
            is_at_rest = last.error < 1 and moves.max(initial=0) < AT_REST
            q, steps = last.q, steps - taken
            stalls = stalls + 1 if taken == 1 and last.error >= self._tolerance else 0
        assert last is not None
        return Optimum(target, q, last.value, not target.automatic and last.error < self._tolerance)

    def first(self, target: Target, warm: Gaussian | None, steps: int) -> Descent:
        """Begin with the best of a few widths. Too narrow a one dives into funnels."""
        mean = warm.mean if warm else first_point(self.problem, self._rng)
        guesses = [warm] if warm else []
        guesses += [Gaussian.independent(self.problem.family.pilot, mean, x) for x in FIRST_SDS]
        if min(values := [self.value(target, q) for q in guesses]) == np.inf:
            failed = Optimum(target, guesses[-1], np.inf, settled=False)
            return (yield from self.first(target, None, steps)) if warm else failed
        q = guesses[int(np.argmin(values))]
        if (scales := held_scales(self.problem)).size:
            # Effects that start equal would drag their scale into the funnel's neck.
            held = replace(target, held=(scales, q.mean[scales]))
            q = (yield from self.settle(held, q, steps=FEW_STEPS)).q
        q = yield from self.loosened(target, q)
        return (yield from self.settle(target, q, steps=steps))

    def continued(self, target: Target, q: Gaussian) -> Descent:
        """Raise the powers in steps from 1, so that outliers are let go a few at a time."""
        stages = min(int(np.ceil((max(target.powers.values()) - 1) / POWER_STEP)), MAX_POWER_STAGES)
        for stage in range(1, stages):
            share = stage / stages
            powers = {name: 1 + (x - 1) * share for name, x in target.powers.items()}
            q = (yield from self.settle(target.at_powers(powers), q, steps=STEPS_PER_ROUND)).q
        q = yield from self.loosened(target, q, steps=MAX_STEPS)
        return (yield from self.anchored(target, q))

    def loosened(
        self, target: Target, q: Gaussian, steps: int = FEW_STEPS
    ) -> Generator[Step, None, Gaussian]:
        """Pool centred effects less for a while, which lifts their scale out of the funnel's neck.

        It lies there if the effects start equal, or if outliers have hidden their differences.
        """
        if self._loose is None:
            return q
        return (yield from self.settle(replace(target, prior=self._loose), q, steps=steps)).q

    def finite(self, target: Target, q: Gaussian) -> Gaussian:
        """Shrink q until the loss is finite at all of its draws."""
        if not target.is_sampled and self.cost(target) > DEAR_STEP:
            return q
        for _ in range(4):
            if self.value(target, q) < np.inf:
                break
            q = q.stretched(np.full(len(q.mean), 1 / 3))
        return q
