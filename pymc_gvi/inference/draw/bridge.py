"""A mode's mass, by bridge sampling between its chains and a Gaussian (Meng and Wong, 1996)."""

import numpy as np
from scipy import optimize, special

from pymc_gvi.inference.draw.chains import ShortChains


def log_mass(short: ShortChains, length: int | None = None) -> tuple[float, float]:
    """Return the log of the integral of ``exp(-energy)`` where the chains ran, and its error.

    The Gaussian is the one that their metric defines, so the draws that set that are not used.
    """
    chains = short.chains
    own = np.transpose([chains.transition()["log_ratio"] for _ in range(length or short.length)])
    fresh = np.array([chains.fresh_log_ratios(short.count) for _ in own.T])
    fresh = np.nan_to_num(fresh, nan=-np.inf)

    def overlaps(level: float) -> list[np.ndarray]:
        return [special.expit(fresh - level).ravel(), special.expit(level - own).mean(axis=1)]

    ends = min(own.min(), fresh.max(initial=-1e9)) - 50, max(own.max(), fresh.max()) + 50
    level = optimize.brentq(
        lambda x: np.diff([y.mean() for y in overlaps(x)])[0], *ends, maxiter=500
    )
    error = np.sqrt(sum(x.var(ddof=1) / x.mean() ** 2 / len(x) for x in overlaps(level)))
    volume = chains.metric.log_volume + short.frame.log_volume
    return level + volume + len(chains.metric.centre) * np.log(2 * np.pi) / 2, float(error)
