"""Short Hamiltonian chains that start from q, and run in its noise until their error is small."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from pymc_gvi.fitting.fit import Fit
from pymc_gvi.sampling.interweaving import Interweaving
from pymc_gvi.solvers.hamiltonian import Chains

#: A call of NumPy costs as much as this many elements, and the chains' own steps this many calls.
CALL_COST, OWN_CALLS = 2000, 100
#: More chains share that cost, but each has to warm up, and is shorter afterwards. That matters
#: less if importance sampling has shown q to be near.
MIN_CHAINS, MAX_CHAINS, MAX_CHAINS_IF_NEAR = 16, 64, 200
#: The transitions in each window of the warm-up. The last tunes the step size alone.
WARM_UP, WARM_UP_IF_NEAR = (8, 12, 6), (8,)
#: The sweeps of interweaving that end a warm-up, to fill the necks that it did not enter.
FIRST_SWEEPS = 6
#: The most gradients that a chain takes, however cheap they are.
MAX_GRADIENTS = 15_000
#: The standard error is that of a batch of draws, of which there are at least this many.
MIN_BATCHES = 64
#: If over this share of the paths diverge, or mixing is slow, every third transition is fine.
FEW_DIVERGENCES, FINE_EVERY = 0.004, 3
#: Divergences even then mark a region that the chains enter seldom, which the spread between
#: batches misses. The error is raised by this many times their share.
PER_DIVERGENCE = 1.5
#: A chain has found another mode if its potential lies this many spreads below the others'.
FAR_HIGHER = 20
#: The quantiles whose error counts, and the Normal density at each.
LEVELS, DENSITIES = np.array([0.1, 0.5, 0.9]), np.array([0.1755, 0.3989, 0.1755])


def least_work(fit: Fit, draws: int) -> float:
    """Estimate the elements computed for this many draws, if the chains mix well."""
    count, leapfrogs = _chain_count(fit, draws), 1.5 * fit.problem.family.size**0.25
    return (sum(WARM_UP) + draws / count) * leapfrogs * (_overhead(fit) + count * fit.cost)


def _chain_count(fit: Fit, draws: int) -> int:
    """Return the number of chains that gives this many draws soonest."""
    warm_up = WARM_UP_IF_NEAR if _starts_near(fit) else WARM_UP
    best = np.sqrt(draws * _overhead(fit) / (sum(warm_up) * (fit.cost + 1)))
    return int(np.clip(best, MIN_CHAINS, MAX_CHAINS_IF_NEAR if _starts_near(fit) else MAX_CHAINS))


def _starts_near(fit: Fit) -> bool:
    """Say whether the chains start near the posterior. A flexible q is changed for their map."""
    return fit.verdict.is_near and not fit.problem.family.overfits


def _overhead(fit: Fit) -> int:
    """Return the cost of a gradient that does not grow with the chains."""
    return CALL_COST * (OWN_CALLS + fit.target.calls)


class ShortChains:
    """The chains of one fit, and an evenly thinned record of their draws.

    Parameters
    ----------
    multiple
        The number of chains is a multiple of this.
    """

    def __init__(self, fit: Fit, draws: int, multiple: int, rng: np.random.Generator) -> None:
        problem, has_gradient = fit.problem, not fit.problem.without_gradient
        fit = fit.but(point=problem.family.for_chains(fit.params))
        self.count = -(-_chain_count(fit, draws) // multiple) * multiple
        self._gradient_cost = _overhead(fit) + self.count * fit.cost
        potential, force = problem.q.potential(fit.params, fit.target.energy)
        if not has_gradient:
            potential = partial(_without_gradient, fit)
        noise = rng.standard_normal((self.count, len(problem.family.noise.order)))
        self._chains = Chains(potential, force if has_gradient else None, noise, rng, _wall(fit))
        self._interweaving, self._rng = Interweaving(fit, _wall(fit)), rng
        self._inverse = problem.q.inverse(fit.params) if self._interweaving.scales.size else None
        self._wrapped = partial(fit.graph.wrapped, centre=fit.draw(0 * noise[:1]))
        self._is_padding = problem.family.noise.order < 0
        self._record: list[dict[str, np.ndarray]] = []
        #: The share of the paths that diverged, in each of the transitions with the finest steps.
        self._diverging: list[float] = []
        self._stride, self._is_warm, self._is_retuned = 1, False, False
        self._windows = WARM_UP_IF_NEAR if _starts_near(fit) else WARM_UP
        self.transitions = 0
        #: The coordinate in which a chain has left for a far higher mode, if one has.
        self._escape: int | None = None
        #: The largest standard error of a quantile or a log sd, in sds, and its coordinate.
        self.error, self.slowest = np.inf, 0

    def run(self, draws: int, tolerance: float, limit: float, budget: float) -> Iterator[None]:
        """Yield after each transition, until ``draws`` of them are within ``tolerance``.

        They stop early if the ``budget`` of elements cannot bring them within ``limit``.
        """
        chains, length = self._chains, -(-draws // self.count)
        most = min(budget / self._gradient_cost, MAX_GRADIENTS)
        if not self._is_warm:
            yield from self._warm_up(self._windows)
        wanted, errors = max(length, len(self._record)), [np.inf] * 3
        while True:
            first, start = chains.gradients, self.transitions
            while len(self._record) * self._stride < wanted:
                self._transition(length)
                yield
                if chains.gradients > most and len(self._record) >= length:
                    break
            if self._escape is not None:
                self.error, self.slowest = 1.0, self._escape
                return
            self.error, self.slowest = _standard_error(self.batches(length))
            # A chain that interweaving has taken into a neck diverges there, and does no harm.
            penalty = PER_DIVERGENCE / 10 if self._inverse is not None else PER_DIVERGENCE
            self.error += penalty * float(np.mean(self._diverging or [0]))
            if self.error <= tolerance or chains.gradients > most:
                return
            taken = len(self._record) * self._stride
            if self.error > 1.5 * tolerance and not self._is_retuned:
                # Slow chains may still have been on their way, and now know the shape better.
                self._is_retuned = True
                yield from self._warm_up((max(taken // 2, WARM_UP[1]), WARM_UP[-1]))
                continue
            errors.append(self.error)
            if self.error > 0.9 * errors[-4]:
                return  # Lengthening the chains three times has not helped.
            rate = (chains.gradients - first) / max(self.transitions - start, 1)
            if first + rate * taken * (self.error / limit) ** 2 > most:
                return
            wanted = int(taken * np.clip(1.15 * (self.error / tolerance) ** 2, 1.25, 2.5))
            # The longer the chains need to mix, the longer they remember where they began.
            del self._record[: len(self._record) // 8]

    def kept(self, length: int, name: str = "draws") -> np.ndarray:
        """Return at most ``length`` evenly spaced entries of each chain, chain by chain."""
        length = min(length, len(self._record))
        places = len(self._record) - 1 - np.arange(length)[::-1] * len(self._record) // length
        return np.stack([self._record[i][name] for i in places], axis=1)

    def batches(self, length: int) -> np.ndarray:
        """Return the kept draws in batches that are nearly independent of each other."""
        draws = self.kept(length)
        parts = int(np.clip(MIN_BATCHES // self.count, 1, max(draws.shape[1] // 25, 1)))
        draws = draws[:, draws.shape[1] % parts :]
        return draws.reshape(self.count * parts, -1, draws.shape[-1])

    @property
    def has_draws(self) -> bool:
        return len(self._record) > 1

    def _warm_up(self, windows: tuple[int, ...]) -> Iterator[None]:
        for i, transitions in enumerate(windows, 1):
            yield from self._chains.tune(transitions, learns_metric=i < len(windows))
            self.transitions += transitions
        for _ in range(FIRST_SWEEPS):
            self._interweave()
        self._record, self._diverging, self._stride, self._is_warm = [], [], 1, True

    def _interweave(self) -> None:
        if self._inverse is not None:
            state = self._chains.state
            thetas = self._interweaving.sweep(state.draws, self._rng)
            points = np.where(self._is_padding, state.points, self._inverse(thetas)[0])
            self._chains.jump(points, (thetas != state.draws).any(axis=1))

    def _transition(self, length: int) -> None:
        is_tight = self._is_retuned or self._chains.divergence_rate > FEW_DIVERGENCES
        stats = self._chains.transition(is_tight and self.transitions % FINE_EVERY == 0)
        self._interweave()
        self.transitions += 1
        values, draws = self._chains.state.values, self._chains.state.draws
        low, middle, high = np.sort(values)[len(values) // 4 :: len(values) // 4][:3]
        if values.min() < middle - FAR_HIGHER * (1 + high - low):
            self._escape = int(np.abs(draws[values.argmin()] - np.median(draws, axis=0)).argmax())
        if stats["is_fine"][0] or not is_tight:
            self._diverging.append(stats["diverging"].mean())
        if self.transitions % self._stride == 0:
            self._record.append(stats | {"draws": self._wrapped(self._chains.state.draws)})
        if len(self._record) >= 3 * length:
            self._record, self._stride = self._record[::-2][::-1], 2 * self._stride


def _standard_error(batches: np.ndarray) -> tuple[float, int]:
    """Return the largest error of a quantile or a log sd, in sds, and its coordinate."""
    count, _, size = batches.shape
    errors = []
    for part in np.array_split(batches, batches.size // 2**22 + 1, axis=2):
        part = np.ascontiguousarray(part.transpose(2, 0, 1))
        ranked = np.sort(part.reshape(len(part), -1), axis=1)
        cuts = ranked[:, (LEVELS * ranked.shape[1]).astype(int)].T[..., None, None]
        means = (part <= cuts).mean(axis=-1) / DENSITIES[:, None, None]
        ends = ranked[:, [len(ranked.T) // 200, -1 - len(ranked.T) // 200]].T[..., None, None]
        squares = ((part.clip(*ends) - ranked.mean(axis=1)[:, None, None]) ** 2).mean(axis=-1)
        with np.errstate(all="ignore"):
            log_sds = squares / squares.mean(axis=1, keepdims=True) / 2
        errors.append(np.vstack([means, log_sds[None]]).std(axis=-1, ddof=1).max(axis=0))
    error = np.nan_to_num(np.concatenate(errors)[:size] / np.sqrt(count), nan=1.0)
    return float(error.max()), int(error.argmax())


def _without_gradient(fit: Fit, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the potential, with the gradient that it would have if q were exact."""
    thetas, logq = fit.problem.q.draw_with_logq(fit.params, noise)
    return fit.target.energy(thetas, False)[0] + logq + (noise**2).sum(axis=1) / 2, noise, thetas


def _wall(fit: Fit) -> Callable[[np.ndarray], np.ndarray] | None:
    """Keep the chains off the plateau of a bounded loss, where most rows are ignored."""
    if not fit.problem.redescends:
        return None

    def is_allowed(thetas: np.ndarray) -> np.ndarray:
        shares = fit.target.ignored(fit.target.complete(thetas))
        return np.max(list(shares.values()), axis=0) <= 0.5

    return is_allowed
