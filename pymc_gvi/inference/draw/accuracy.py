"""Measure how far q's draws lie from the posterior's, and put that into words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from pymc_gvi.graph.labels import on_own_scale
from pymc_gvi.graph.model import ModelGraph

#: A mean that is off by this many sds, or an sd that is off by this log ratio, earns a warning.
MAX_ERROR = 0.2
#: Half of that is harmless. An error counts only if it stands clear of this beyond its noise.
SMALL_ERROR = MAX_ERROR / 2
#: The quantiles that are compared, and the last of them for a standard Normal.
LEVELS, QUANTILE = (0.1, 0.3, 0.5, 0.7, 0.9), 1.2816
#: The share of each tail that is clipped, so that a variable with no variance has an sd too.
CLIPPED = 0.005
#: The chance that noise alone exceeds its allowance, in any entry of any variable.
FALSE_ALARMS = 0.02
#: The most numbers of each variable's draws that are compared at a time.
BLOCK = 2**22


@dataclass(frozen=True)
class Error:
    """How far q is off in a variable: in its ``"sd"`` as a log ratio, and otherwise in sds."""

    name: str
    kind: str
    size: float
    noise: float

    @property
    def at_least(self) -> float:
        return abs(self.size) - self.noise

    @property
    def is_large(self) -> bool:
        return abs(self.size) > self._unit * MAX_ERROR and self.at_least > self._unit * SMALL_ERROR

    @property
    def is_small(self) -> bool:
        """Whether even the far end of the noise is harmless, so that a noisy check passes less."""
        return abs(self.size) + self.noise < self._unit * 2.5 * MAX_ERROR

    @property
    def _unit(self) -> float:
        # An sd that is off by the limit moves the outer quantiles by this much more.
        return 1 if self.kind in ("mean", "sd") else QUANTILE

    def __str__(self) -> str:
        if self.kind != "sd":
            side = "high" if self.size > 0 else "low"
            return f"the {self.kind} of {self.name!r} is at least {self.at_least:.2f} sd too {side}"
        share = abs(np.expm1(np.sign(self.size) * self.at_least))
        side = "large" if self.size > 0 else "small"
        return f"the sd of {self.name!r} is at least {share:.0%} too {side}"


def weighted_error(
    graph: ModelGraph, thetas: np.ndarray, own: np.ndarray, posterior: np.ndarray
) -> float:
    """Return the largest error, given weights that make the draws q's, and the posterior's."""
    worst, weights = 0.0, np.array([own, posterior])
    for draws in (thetas, *on_own_scale(graph, thetas).values()):
        draws = draws - own @ draws
        means = weights @ draws
        sds = np.sqrt(weights @ draws**2 - means**2)
        varies = _varies(draws, sds[0])
        errors = [means[1, varies] / sds[1, varies], np.log(sds[0, varies] / sds[1, varies])]
        worst = np.maximum(worst, np.abs(errors).max(initial=0))
    # Two humps can have the mean and the sd of one.
    standard = (thetas - own @ thetas) / np.sqrt(own @ (thetas - own @ thetas) ** 2)
    for level in LEVELS:
        gaps = (posterior - own) @ (standard < special.ndtri(level))
        # The gap is in its own standard deviations, so that noise in a tail does not fail a fit.
        unit = QUANTILE * np.sqrt(level * (1 - level))
        worst = np.maximum(worst, np.abs(gaps).max(initial=0) / unit)
    return float(worst)


def errors_against(graph: ModelGraph, own: np.ndarray, batches: np.ndarray) -> list[Error]:
    """Compare draws from q with independent batches of the posterior's. The surest come first."""
    count, length, size = batches.shape
    ours, theirs = (on_own_scale(graph, x) for x in (own, batches.reshape(count * length, size)))
    errors: list[Error] = []
    for name, draws in theirs.items():
        margin = -special.stdtrit(count - 1, FALSE_ALARMS / (14 * len(theirs) * draws.shape[1]))
        for part in np.array_split(np.arange(draws.shape[1]), draws.size // BLOCK + 1):
            errors += _worst(name, ours[name][:, part], draws[:, part], count, margin)
    return sorted(errors, key=lambda error: -error.at_least)


def _worst(
    name: str, own: np.ndarray, draws: np.ndarray, batches: int, margin: float
) -> Iterator[Error]:
    ranked = np.sort(draws.T, axis=1).T
    low, *cuts, high = ranked[(len(draws) * np.array([CLIPPED, *LEVELS, 1 - CLIPPED])).astype(int)]
    own, draws = own.clip(low, high), draws.clip(low, high)
    mean, sd = draws.mean(axis=0), draws.std(axis=0)
    if not (varies := _varies(draws, sd)).any():
        return
    parts = []
    for level, cut in zip(LEVELS, cuts, strict=True):
        density = stats.norm.pdf(special.ndtri(level))
        ours, theirs = ((x < cut)[:, varies] / density for x in (own, draws))
        scores = (special.ndtri((x > 0).mean(axis=0).clip(1e-3, 1 - 1e-3)) for x in (theirs, ours))
        parts.append((f"{level:.0%} point", np.subtract(*scores), ours, theirs))
    own, draws = (((x - mean) / np.where(varies, sd, 1))[:, varies] for x in (own, draws))
    shift, spread = own.mean(axis=0), np.maximum(own.std(axis=0), 1e-6)
    of_sd = "sd", np.log(spread), ((own - shift) / spread) ** 2 / 2, draws**2 / 2
    for kind, sizes, ours, theirs in (("mean", shift, own, draws), of_sd, *parts):
        between = theirs.reshape(batches, -1, len(sizes)).mean(axis=1).var(axis=0, ddof=1)
        noise = margin * np.sqrt(between / batches + ours.var(axis=0) / len(ours))
        for worst in {np.argmax(np.abs(sizes) + side * noise) for side in (-1, 1)}:
            yield Error(name, kind, float(sizes[worst]), float(noise[worst]))


def _varies(draws: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Leave out entries that are constant but for rounding, as a correlation's diagonal is."""
    return sd > 1e-12 * np.maximum(np.abs(draws[0]), 1e-3 * sd.max(initial=0))
