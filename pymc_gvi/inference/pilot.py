"""Find the right optimum cheaply: a Gaussian under KL, on few draws, from several starts."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inference.data import LocalData, Subset
from pymc_gvi.inference.problem import Problem
from pymc_gvi.inference.target import Target
from pymc_gvi.losses import LogLoss
from pymc_gvi.solvers.gaussian import Gaussian
from pymc_gvi.solvers.newton import Iterate, newton

TOLERANCE = 0.05
#: The log ratio within which an automatic weight has settled.
WEIGHT_TOLERANCE = 0.02
#: Another optimum is a rival if its objective is this near: it holds over 5% as much mass.
RIVAL_GAP = 3.0
#: Elements computed per step, summed over the extra starts, that ``starts="auto"`` spends.
STARTS_BUDGET = 2e7


@dataclass(frozen=True)
class Optimum:
    """Where one start ended, with the weights that it ended under."""

    target: Target
    q: Gaussian
    value: float
    settled: bool

    def distance(self, q: Gaussian) -> np.ndarray:
        """Return how far each mean lies from that of ``q``, in the wider of their two sds."""
        return np.abs(q.mean - self.q.mean) / np.maximum(q.sd, self.q.sd)


Search = Generator[tuple[Target, Iterate], None, Optimum]


class Pilot:
    """Searches for the optimum of the Gibbs posterior that the final fit starts from."""

    def __init__(self, problem: Problem, starts: int | None, rng: np.random.Generator) -> None:
        self._problem, self._starts, self._rng = problem, starts, rng
        self._pattern = problem.form.pilot
        # A Gaussian creeps along a hierarchy's valleys, and is far from the final fit anyway.
        self._tolerance = 0.3 if problem.structure.effects else TOLERANCE
        self._noise = self._pattern.noise(rng, max(self._pattern.min_draws, 32))
        #: Another optimum that is nearly as good, if one was found.
        self.rival: Optimum | None = None
        #: The fit under the log loss.
        self.plain: Optimum | None = None

    def search(self, q: Gaussian | None = None) -> Search:
        """Yield the steps of the main start, ``q`` if given, and return the best optimum."""
        problem = self._problem
        if q is not None:
            return (yield from self._anchored(problem.target(), q))
        subset = self._subsample()
        plain = replace(problem.target(problem.likelihood), subset=subset)
        self.plain = first = yield from self._from_scratch(plain)
        if subset and not first.settled:
            # A rare category may be missing from the subsample, and leave a direction flat.
            plain = replace(plain, subset={})
            self.plain = first = yield from self._from_scratch(plain)
        if problem.without_gradient:
            return first

        target = replace(problem.target(), subset=plain.subset)
        is_robust = any(loss.redescends for loss in target.data.losses.values())
        if is_robust and problem.graph.started:
            # The log-loss fit has one optimum, and would forget where the user asked to start.
            mean, given = first.q.mean.copy(), problem.graph.layout.indices(problem.graph.started)
            mean[given] = problem.graph.start[given]
            main = yield from self._anchored(target, first.q.at(mean))
        elif is_robust:
            main = yield from self._continued(target, first.q)
        elif all(loss == LogLoss() for loss in target.data.losses.values()):
            main = first
        else:
            main = yield from self._anchored(target, first.q)
        starts = self._robust_starts(target, first) if is_robust else self._dispersed(main)
        best = self._best(main, starts, 7 if is_robust else 4)
        if best.value == np.inf:
            self._refuse(best)
        if best.target.subset:
            best = yield from self._anchored(replace(best.target, subset={}), best.q)
        return best

    def settle(
        self, target: Target, q: Gaussian, known: Sequence[Optimum] = (), steps: int = 80
    ) -> Search:
        """Alternate Newton steps with new weights, until both rest or reach a known optimum."""
        last, stalls = None, 0
        while steps > 0 and stalls < 2:
            calibrated, changes = target.calibrated(q.mean + q.scale(self._noise))
            is_steady = max(changes.values(), default=0) < WEIGHT_TOLERANCE
            if last and is_steady and last.error < self._tolerance:
                return Optimum(target, q, last.value, settled=True)
            target, taken = calibrated, 0
            iterates = newton(target.energy, q, self._noise, self._tolerance)
            for last in islice(iterates, 6 if changes else steps + 1):
                taken += 1
                yield target, last
                for optimum in known:
                    if last.error < 1 and optimum.distance(last.q).max(initial=0) < 1:
                        return optimum
            assert last is not None
            q, steps = last.q, steps - taken
            stalls = stalls + 1 if taken == 1 and last.error >= self._tolerance else 0
        assert last is not None
        return Optimum(target, q, last.value, not target.automatic and last.error < self._tolerance)

    def _anchored(self, target: Target, q: Gaussian, known: Sequence[Optimum] = ()) -> Search:
        """Settle, and again each time that the fit has left the anchor of its loss behind."""
        for _ in range(12):
            if target.data.anchored:
                anchor = target.complete(q.mean[None])[0]
                target = replace(target, data=target.data.rebuilt(target.data.losses, anchor))
            optimum = yield from self.settle(target, self._narrowed(target, q), known)
            if not target.data.anchored or optimum.distance(q).max(initial=0) < 0.3:
                return optimum
            target, q = optimum.target, optimum.q
        return replace(optimum, settled=False)

    def _continued(self, target: Target, q: Gaussian) -> Search:
        """Raise the powers in steps from 1, so that outliers are let go a few at a time."""
        stages = int(np.ceil((max(target.powers.values()) - 1) / 0.3))
        for stage in range(1, min(stages, 4)):
            share = stage / min(stages, 4)
            powers = {name: 1 + (x - 1) * share for name, x in target.powers.items()}
            q = (yield from self.settle(replace(target, powers=powers), q, steps=6)).q
        return (yield from self._anchored(target, q))

    def _from_scratch(self, target: Target) -> Search:
        q = self._first_guess(target)
        if loose := self._problem.loosened_prior():
            # Centred effects start equal, which draws their scale down into the funnel.
            q = (yield from self.settle(replace(target, prior=loose), q, steps=15)).q
        return (yield from self.settle(target, q))

    def _first_guess(self, target: Target) -> Gaussian:
        """Choose the best of a few widths about the start. Too narrow a one dives into funnels."""
        mean = self._problem.graph.start[: self._problem.form.size]
        guesses = [Gaussian.independent(self._pattern, mean, sd) for sd in (0.5, 0.02, 1e-3, 1e-6)]
        values = [self._value(target, q) for q in guesses]
        if min(values) == np.inf:
            self._refuse(Optimum(target, guesses[-1], np.inf, False))
        return guesses[int(np.argmin(values))]

    def _narrowed(self, target: Target, q: Gaussian) -> Gaussian:
        """Shrink q until the loss is finite at all of its draws."""
        if not target.subset and target.cost * len(self._noise) > STARTS_BUDGET:
            return q
        for _ in range(4):
            if self._value(target, q) < np.inf:
                break
            q = replace(q, core=q.core / 3, cross=q.cross / 3, blocks=q.blocks / 3)
        return q

    def _value(self, target: Target, q: Gaussian) -> float:
        return float(target.energy(q.mean + q.scale(self._noise), False)[0].mean() - q.entropy)

    def _refuse(self, optimum: Optimum) -> None:
        draws = optimum.q.mean + optimum.q.scale(self._noise)
        full = self._problem.graph.with_start_state(draws)
        names = quoted(self._problem.culprits(optimum.target, full))
        if optimum.target.data is self._problem.likelihood:
            raise GVIError(
                f"The log density of {names} is not finite right beside the start, which lies on "
                "the edge of its support. Pass a start= inside it, or add a transform."
            )
        raise GVIError(
            f"The loss of {names} is not finite where the data put the parameters. Under BetaLoss "
            "and GammaLoss, the integral of the density's power diverges when the density has a "
            "steep pole, as a Gamma, Weibull or Beta has with a shape under 1 - 1 / beta. Use a "
            "beta nearer to 1, or model the log of the data."
        )

    def _subsample(self) -> Subset:
        size = max(4000, 100 * self._problem.form.size)
        return {
            name: np.sort(self._rng.choice(rows, size, replace=False))
            for name, rows in self._problem.data.rows.items()
            if rows > 3 * size
        }

    def _best(self, main: Optimum, starts: Iterator[tuple[Target, Gaussian]], most: int) -> Optimum:
        """Settle each start, and compare the sound optima under one set of weights."""
        affordable = 1 + int(STARTS_BUDGET // (main.target.cost * len(self._noise) + 1))
        count = self._starts or min(most, affordable)
        found = [main]
        for target, q in islice(starts, count - 1):
            optimum = _finish(self._anchored(target, q, [x for x in found if x.settled]))
            if not any(optimum is x for x in found):
                found.append(optimum)
        if len(found) == 1:
            return main
        sound = [x for x in found if x.settled and not self._ignores_most(x)]
        if not main.settled and not main.target.automatic:
            # Newton's method may be slow where L-BFGS is not, so the main start stays in the race.
            sound.append(main)
        if not sound:
            return min(found, key=lambda x: x.value == np.inf)
        common = sound[0].target
        if common.data.anchored:
            common = replace(common, data=main.target.data)
        values = np.array([self._value(common, x.q) for x in sound])
        best = sound[int(np.argmin(values))]
        for other, gap in zip(sound, values - values.min(), strict=True):
            is_apart = other.settled and best.distance(other.q).max(initial=0) > 3
            if gap < RIVAL_GAP and is_apart and self._has_ridge(common, best.q.mean, other.q.mean):
                self.rival = other
        return best

    def _has_ridge(self, target: Target, one: np.ndarray, other: np.ndarray) -> bool:
        """Say whether the energy rises between two points, as it does not along one long valley."""
        energies = target.energy(np.linspace(one, other, 17), gradient=False)[0]
        return bool(energies.max() > energies[[0, -1]].max() + 0.5)

    def _ignores_most(self, optimum: Optimum) -> bool:
        target = optimum.target
        shares = target.data.ignored(target.complete(optimum.q.mean[None])[0], target.subset)
        return max(shares.values(), default=0) > 0.5

    def _dispersed(self, main: Optimum) -> Iterator[tuple[Target, Gaussian]]:
        """Yield starts across the prior, to find a second mode. Scales stay where they are."""
        problem, q = self._problem, main.q
        layout, origin = problem.graph.layout, problem.graph.start[: len(q.mean)]
        free = np.ones(len(origin), dtype=bool)
        free[layout.indices(problem.structure.scales - problem.graph.in_intervals)] = False
        points = [np.where(free, 2 * origin - q.mean, q.mean)]

        free[layout.indices(problem.structure.effects)] = False
        probes = problem.graph.with_start_state(np.vstack([origin, origin + 0.01 * free]))
        curvature = np.diff(main.target.prior.total(probes)[1], axis=0)[0] / 0.01
        spread = np.abs(q.mean - origin) + 10 * q.sd
        spread[curvature > 0] = curvature[curvature > 0] ** -0.5
        for _ in range(max(3, (self._starts or 0) // 2)):
            offset = spread * self._rng.uniform(0.7, 1.5, len(origin))
            offset *= self._rng.choice([-1, 1], len(origin))
            points += [np.where(free, origin + side, q.mean) for side in (offset, -offset)]
        for point in points:
            if self._starts or not self._slopes_down(main, point):
                yield main.target, q.at(point)

    def _slopes_down(self, optimum: Optimum, point: np.ndarray) -> bool:
        """Say whether the energy falls all along the line to the optimum, so no mode lies on it."""
        shares = np.concatenate([np.linspace(1, 0.2, 9), 0.2 * 0.6 ** np.arange(1, 8)])[:, None]
        line = optimum.q.mean + shares * (point - optimum.q.mean)
        energies = np.minimum(optimum.target.energy(line, gradient=False)[0], 1e300)
        return bool(np.all(energies <= np.minimum.accumulate(energies) + 0.5))

    def _robust_starts(self, target: Target, plain: Optimum) -> Iterator[tuple[Target, Gaussian]]:
        """Yield fits that outliers are less likely to have moved than the log-loss fit."""
        if self._problem.graph.started:
            yield target, _finish(self._continued(target, plain.q)).q
        harsher = {name: max(x + 0.5, 2) if x > 1 else x for name, x in target.powers.items()}
        yield target, _finish(self.settle(replace(target, powers=harsher), plain.q, steps=20)).q
        if not isinstance(target.data, LocalData):
            return
        # Leave out the rows that move the fit most, whether by their residual or their leverage.
        draws = plain.target.complete(plain.q.mean + plain.q.scale(self._noise))
        calm = self._lowest(plain.target, draws, lambda losses: losses.var(axis=0))
        yield target, self._trimmed(plain, calm)
        while True:
            few = {
                name: self._rng.permutation(rows)[: max(2 * len(plain.q.mean), 6)]
                for name, rows in calm.items()
            }
            yield target, self._trimmed(plain, few)

    def _trimmed(self, plain: Optimum, subset: Subset) -> Gaussian:
        """Fit the log loss to some rows, and then twice to the rows that fit best."""
        q = plain.q
        for _ in range(3):
            target = replace(plain.target, subset=subset)
            q = _finish(self.settle(target, q, steps=8)).q
            subset = self._lowest(plain.target, target.complete(q.mean[None]), lambda x: x[0])
        return q

    def _lowest(
        self, plain: Target, thetas: np.ndarray, score: Callable[[np.ndarray], np.ndarray]
    ) -> Subset:
        """Keep the three quarters of the robustly scored rows whose log losses score lowest."""
        data, subset = plain.data, dict(plain.subset)
        assert isinstance(data, LocalData)
        for name, loss in self._problem.data.losses.items():
            if loss.redescends and data.rows[name] > 3:
                rows = subset.get(name, np.arange(data.rows[name]))
                (losses,) = data.terms[name].pointwise(["loss"], thetas, rows=rows)
                with np.errstate(invalid="ignore", over="ignore"):
                    scores = score(losses.reshape(len(thetas), len(rows), -1).sum(axis=-1))
                subset[name] = np.sort(rows[np.argsort(scores)[: 3 * len(rows) // 4]])
        return subset


def _finish(search: Search) -> Optimum:
    while True:
        try:
            next(search)
        except StopIteration as end:
            return end.value
