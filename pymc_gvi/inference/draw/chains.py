"""Short Hamiltonian chains that start from q, and run until their error is small."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from pymc_gvi.inference.draw.compiled import compiling
from pymc_gvi.inference.draw.frames import ModelFrame, frame_for
from pymc_gvi.inference.draw.mixing import standard_error
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.runtime import seconds_left
from pymc_gvi.numerics.execute.interpreter import CALL_COST
from pymc_gvi.numerics.solvers.hamiltonian import Chains, State, are_far_up

#: The draws that the chains are judged on, even if fewer are wanted.
DRAWS = 4000
#: The standard error, in sds, at which they stop, and above which they have not mixed.
TOLERANCE, LIMIT = 0.06, 0.1
#: The elements that they may compute, and those that take as long as compiling a path.
BUDGET, COMPILER_COST = 2e11, 5e8
#: The transitions in each window of the warm-up. The last tunes the step size alone.
WARM_UP = (6, 10, 6)

Region = Callable[[np.ndarray], np.ndarray]


def obstacle(fit: Fit) -> str | None:
    """Say why chains are not run on this fit unasked, if that is so."""
    if reason := fit.problem.why_unchecked:
        return reason
    if any(x.is_remote for x in fit.target.data.values()) or 10 * DRAWS * fit.target.cost > BUDGET:
        return "the model or its data are too large for chains"
    return None


class ShortChains:
    """The chains of one fit, and an evenly thinned record of their draws.

    Parameters
    ----------
    multiple
        The number of chains is a multiple of this.
    """

    def __init__(self, fit: Fit, draws: int, multiple: int, rng: np.random.Generator) -> None:
        self._fit, self._rng = fit, rng
        self._region: Region = lambda x: np.ones(len(x), bool)
        #: The part of these chains' error that shows in the draws of all the modes together.
        self.weight = 1.0
        # More chains share the cost of a call, but each has to warm up, and is shorter afterwards.
        overhead, cost = CALL_COST * (100 + fit.target.calls), fit.cost
        draws, multiple = max(draws, DRAWS), np.lcm(multiple, 2)
        best = np.clip(np.sqrt(draws * overhead / (sum(WARM_UP) * (cost + 1))), 16, 96)
        self.count = int(-(-best // multiple) * multiple)
        self.length, self._gradient_cost = -(-draws // self.count), overhead + self.count * cost

        self.frame = frame = frame_for(fit)
        start = frame.start(self.count, rng)
        self.chains = Chains(frame.potential, frame.force, *start, rng, self._is_allowed)
        self._centre = np.median(self.chains.state.draws, axis=0)
        self._record: list[dict[str, np.ndarray]] = []
        self._stride, self._compiling = 1, compiling(frame, self.chains)
        self._may_compile = fit.request.backend != "numpy" and bool(frame.force)
        self._switch_at = np.inf
        #: A draw at which a chain has left for a far higher mode, if one has.
        self.escape: np.ndarray | None = None
        #: The largest standard error of a quantile or a log sd, in sds, and its coordinate.
        self.error, self.slowest = np.inf, 0

    def run(self) -> Iterator[None]:
        """Yield after each transition, until the draws are good or the budget is spent."""
        chains, most = self.chains, min(BUDGET / self._gradient_cost, 40_000)
        yield from self.warm_up()
        wanted, errors = self.length, [np.inf] * 4
        while True:
            first, start = chains.gradients, chains.transitions
            while len(self._record) * self._stride < wanted or len(self._record) < self.length:
                self._compile_if_it_pays(wanted - len(self._record) * self._stride)
                self._transition()
                yield
                if self.escape is not None:
                    return
                if chains.gradients > most and len(self._record) >= self.length:
                    break
            self.error, self.slowest = standard_error(self.kept())
            # Divergences mark a region that is entered too seldom, which no spread can show.
            self.error = self.weight * (self.error + self.diverging)
            if self.error <= TOLERANCE or chains.gradients > most:
                return
            errors.append(self.error)
            taken = len(self._record) * self._stride
            rate = (chains.gradients - first) / max(chains.transitions - start, 1)
            if self.error > 0.9 * errors[-5] or rate * taken * (self.error / LIMIT) ** 2 > 4 * most:
                return
            wanted = int(taken * np.clip(1.15 * (self.error / TOLERANCE) ** 2, 1.25, 2))
            # Slow chains remember where they began. By now they also know the shape better, and
            # one chain of so many has too little say in that to bias its own draws.
            del self._record[: len(self._record) // 4]
            if self.error > 1.2 * TOLERANCE:
                yield from self._adapt((min(taken // 3, 60), WARM_UP[-1]), is_first=False)

    def keep_in(self, region: Region = lambda x: np.ones(len(x), bool)) -> None:
        """Confine the chains to one mode and one turn of each angle, to measure their mass."""
        wrapped = partial(self._fit.graph.wrapped, centre=self._centre)

        self._region = lambda x: region(x) & (wrapped(x) == x).all(axis=1)
        self.chains.replace(~self._region(self.chains.state.draws))

    def warm_up(self) -> Iterator[None]:
        if not self.chains.transitions:
            yield from self._adapt(WARM_UP[-1:] if self._fit.verdict.is_near else WARM_UP)

    def without_steps(self, count: int) -> np.ndarray | None:
        """Return independent draws, if those are dear and the warm-up has found their Gaussian.

        Where the log ratio of two densities has the sd s, no mean or quantile is off by much more.
        """
        chains, frame = self.chains, self.frame
        is_dear = self.length * self._gradient_cost > 4 * COMPILER_COST
        if not (is_dear and chains.is_exact and isinstance(frame, ModelFrame)):
            return None
        ratios = [chains.fresh_log_ratios(self.count) for _ in range(128 // self.count + 1)]
        if not np.isfinite(ratios).all() or np.std(ratios) > TOLERANCE / 2:
            return None
        self.error, thetas = float(np.std(ratios)), np.empty((count, len(self._centre)))
        for part in np.split(thetas, range(self.count, count, self.count)):
            part[:] = frame.draws(chains.metric.points(self._rng.standard_normal(part.shape)))
        return thetas

    def kept(self, name: str = "draws", length: int | None = None) -> np.ndarray:
        """Return evenly spaced entries of each chain, chain by chain."""
        length = min(length or self.length, len(self._record))
        places = len(self._record) - 1 - np.arange(length)[::-1] * len(self._record) // length
        return np.stack([self._record[i][name] for i in places], axis=1)

    @property
    def has_draws(self) -> bool:
        return len(self._record) > 3

    @property
    def diverging(self) -> float:
        """The share of the recorded transitions that diverged."""
        return float(np.mean([x["diverging"] for x in self._record]))

    def _adapt(self, windows: tuple[int, ...], is_first: bool = True) -> Iterator[None]:
        chains = self.chains
        is_bent = self.frame.map and self.frame.map.evidence and len(self._centre) < self.count
        for i, transitions in enumerate(windows, 1):
            states, moves = [], np.zeros(self.count)
            for moved in chains.tune(transitions):
                states.append(chains.state)
                moves += moved
                self._compile_if_it_pays(self.length)
                yield
            # A chain that began on a wall, or far out, can neither mix nor show the spread. Later,
            # a slow one is evidence of a hard region, and stays.
            is_stuck = (moves == 0) | are_far_up(chains.state.values)
            chains.replace(is_stuck & is_first)
            # Even single steps can miss the tail of a small model's scale, until that is bent in.
            if chains.is_exact and is_first and not (is_bent and i < len(windows)):
                return
            if i < len(windows) and not is_stuck.all():
                late = states[transitions // 3 :: transitions // 60 + 1]
                parts = (np.stack(x, axis=1)[~is_stuck] for x in zip(*late, strict=True))
                seen = State(*(x.reshape(-1, *x.shape[2:]) for x in parts))
                points, chains.metric = self.frame.learn(seen, chains.state, self._rng)
                chains.place(points)

    def _compile_if_it_pays(self, transitions: int) -> None:
        """Work is counted, and not timed, so that a seed gives the same draws."""
        chains, compiler = self.chains, COMPILER_COST / self._gradient_cost
        # NumPy still gives the value at the end of each path.
        saved = np.pi / 2 * chains.metric.longest / chains.step_size - 1
        trust = min(chains.transitions / sum(WARM_UP[:2]), 1) ** 2  # the first steps are too short
        work = chains.gradients + transitions * saved * trust * (1 + len(self._fit.modes))
        if self._may_compile and work * (saved > 0.5) >= compiler and seconds_left() > 10:
            self._may_compile, self._switch_at = False, chains.gradients + compiler / 3
            next(self._compiling, None)
        elif chains.gradients > self._switch_at:
            next(self._compiling, None)

    def _transition(self) -> None:
        stats, (_, values, _, draws) = self.chains.transition(), self.chains.state
        low, middle, high = np.sort(values)[len(values) // 4 :: len(values) // 4][:3]
        if values.min() < middle - 20 * (1 + high - low):
            self.escape, self.error = draws[values.argmin()], 1.0
            self.slowest = int(np.abs(self.escape - self._centre).argmax())
        if self.chains.transitions % self._stride == 0:
            self._record.append(stats | {"draws": self._fit.graph.wrapped(draws, self._centre)})
        if len(self._record) >= 3 * self.length:
            self._record, self._stride = self._record[::-2][::-1], 2 * self._stride

    def _is_allowed(self, thetas: np.ndarray) -> np.ndarray:
        """With no tether, also keep the chains off the plateau where most rows are ignored."""
        shares = self._fit.target.ignored(thetas).values() if self._fit.target.has_plateau else ()
        return np.all([self._region(thetas), *(x <= 0.5 for x in shares)], axis=0)
