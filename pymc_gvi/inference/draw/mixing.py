"""How well many short chains have mixed. Draws have the axes chain, draw and coordinate."""

import arviz as az
import numpy as np
import xarray as xr
from scipy import stats

LEVELS = np.array([0.1, 0.5, 0.9])


def standard_error(draws: np.ndarray) -> tuple[float, int]:
    """Return the largest error of a quantile or a log sd, in sds, and its coordinate.

    It comes from the spread between the chains. A drift that they share does not show there, so
    what stands clear of the noise in that counts too.
    """
    # Few chains give a noisy spread, so long ones are cut into batches that are nearly independent.
    chains, length, size = draws.shape
    pieces = int(np.clip(64 // chains, 1, max(length // 25, 1)))
    draws, errors = draws[:, length % (2 * pieces) :], []
    margin, densities = stats.t.isf(1e-3 / size, chains - 1), stats.norm.pdf(stats.norm.ppf(LEVELS))
    for part in np.array_split(draws, draws.size // 2**20 + 1, axis=2):
        part = np.ascontiguousarray(part.transpose(2, 0, 1))
        part = part.reshape(len(part), chains * pieces, -1)
        ranked = np.sort(part.reshape(len(part), -1), axis=1)
        cuts = ranked[:, (LEVELS * ranked.shape[1]).astype(int)].T[..., None, None]
        ends = ranked[:, [len(ranked.T) // 200, -1 - len(ranked.T) // 200]].T[..., None, None]
        gaps = part.clip(*ends) - ranked.mean(axis=1)[:, None, None]
        with np.errstate(all="ignore"):
            squares = (gaps**2).mean(axis=-1)
            variances = squares.mean(axis=1, keepdims=True)
            of_quantiles = (part <= cuts).mean(axis=-1) / densities[:, None, None]
            found = [*of_quantiles, squares / variances / 2]
            halves = gaps.reshape(len(part), chains, 2, -1).mean(axis=-1)
            drifts = np.diff(halves)[..., 0] / variances**0.5
        spread = np.std(found, axis=-1, ddof=1).max(axis=0) / np.sqrt(chains * pieces)
        drift = np.abs(drifts.mean(axis=1)) - margin * drifts.std(axis=1, ddof=1) / np.sqrt(chains)
        errors.append(spread + drift.clip(0))
    error = np.nan_to_num(np.concatenate(errors), nan=1.0)
    return float(error.max()), int(error.argmax())


def nested_rhat(draws: np.ndarray, groups: int = 4) -> float:
    """Return the largest R-hat between the early and the late halves of groups of chains.

    Unlike the usual one, it is near 1 for short chains that mix (Margossian et al., 2024).
    """
    joined = end_to_end(draws[: len(draws) // groups * groups], groups)
    with np.errstate(all="ignore"):
        found = az.rhat(xr.Dataset({"x": (("chain", "draw", "entry"), joined)}), method="split")
    return float(found["x"].max())


def end_to_end(draws: np.ndarray, chains: int) -> np.ndarray:
    """Join short chains into long ones, early halves first, so that a split R-hat sees a drift."""
    halves = np.array_split(draws, 2, axis=1)
    return np.concatenate([x.reshape(chains, -1, *draws.shape[2:]) for x in halves], axis=1)
