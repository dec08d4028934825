"""Compare q with the Gibbs posterior by importance sampling, which is cheap where it works."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_gvi.compat import smooth_weights
from pymc_gvi.inference.draw.accuracy import MAX_ERROR, SMALL_ERROR, weighted_error
from pymc_gvi.inference.fit import Fit

#: Above this Pareto k, importance sampling from q cannot be relied on (Vehtari et al., 2024).
MAX_PARETO_K = 0.7
#: Elements computed for the draws, and the fewest and the most draws of each kind.
BUDGET, MIN_DRAWS, MAX_DRAWS = 1e7, 64, 2000
#: In half of the draws, one coordinate of the noise is this much wider, to find what q leaves out.
STRETCH = 3.0
#: The weights measure q's error only if they keep this share of the effective draws.
MIN_EFFICIENCY = 0.5
#: Above this Pareto k the weights have no variance, which matters unless their logs' sd is small.
HEAVY_TAIL, EVEN = 0.5, 0.05
#: Within this error, chains start so near to the posterior that a short warm-up serves.
NEAR_ERROR = 0.16
#: Centred effects whose log scale has an sd above this may have a neck that no draw of q enters.
NECK = 0.35
#: Log ratios with an sd under this are level but for rounding, and have no tail to fit.
LEVEL = 1e-3


@dataclass(frozen=True, eq=False)
class Comparison:
    """Draws from q, with the log of the posterior over q at each, and what they show."""

    thetas: np.ndarray
    log_ratios: np.ndarray
    pareto_k: float = np.nan
    is_near: bool = False
    is_right: bool = False


def log_ratios(fit: Fit, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return draws from q, and the log of the Gibbs posterior over q at each, up to a constant."""
    parts = np.array_split(noise, noise.size // 2**20 + 1)
    mapped = [fit.problem.q.draw_with_logq(fit.params, part) for part in parts]
    thetas, logq = map(np.concatenate, zip(*mapped, strict=True))
    return thetas, -fit.target.energy(thetas, gradient=False)[0] - logq


def compare(fit: Fit, rng: np.random.Generator, budget: float = BUDGET) -> Comparison:
    count = int(np.clip(budget / fit.cost, MIN_DRAWS, MAX_DRAWS))
    width = len(fit.problem.family.noise.order)
    noise = rng.standard_normal((2 * count, width))
    if width:
        noise[np.arange(count, 2 * count), np.arange(count) % width] *= STRETCH
    thetas, ratios = log_ratios(fit, noise)
    plain = ratios[:count]
    if fit.problem.blocks or not np.isfinite(plain).all():
        return Comparison(thetas[:count], plain)
    pareto_k = float(smooth_weights(plain)[1]) if plain.std() > LEVEL else 0.0
    if not width:
        return Comparison(thetas[:count], plain, pareto_k, is_near=True, is_right=True)

    # The density that the two halves were drawn from, over q's.
    stretched = special.logsumexp(noise[:, :count] ** 2 * (1 - STRETCH**-2) / 2, axis=1)
    own = -np.logaddexp(0, stretched - np.log(STRETCH * min(width, count)))
    is_usable = np.isfinite(ratios) & np.isfinite(thetas).all(axis=1)
    own, posterior = (special.softmax(x[is_usable]) for x in (own, own + ratios))
    if not own @ own > MIN_EFFICIENCY * (posterior @ posterior):
        return Comparison(thetas[:count], plain, pareto_k)
    with np.errstate(all="ignore"):
        error = weighted_error(fit.graph, thetas[is_usable], own, posterior)
    # A heavy tail of the weights means that the draws understate the error.
    error *= 1 + (pareto_k > HEAVY_TAIL and plain.std() > EVEN)
    scales = fit.graph.layout.indices(fit.problem.structure.centred_scales)
    # A doubted prior may have a shoulder of mass that no draw of q reaches either.
    if (thetas[:count, scales].std(axis=0) > NECK).any() or fit.problem.doubts:
        error = np.inf
    # Few draws add noise to the error, and more of them cost far less than chains would.
    if SMALL_ERROR <= error < MAX_ERROR and count < MAX_DRAWS / 2 and budget == BUDGET:
        return compare(fit, rng, 6 * count * fit.cost)
    return Comparison(thetas[:count], plain, pareto_k, error < NEAR_ERROR, error < SMALL_ERROR)
