"""The inverse-gamma hyper-priors that ``full_bayes`` and ``hierarchical_regression`` share."""

from typing import Any

import numpy as np
from scipy import stats

from pymc_gvi.conjugate.empirical import maximize_evidence
from pymc_gvi.conjugate.spectrum import Spectrum
from pymc_gvi.errors import GVIError, check_number

# The posterior of rho2 is about inverse-gamma, with shape a + (effective coefficients) / 2. Its
# sd exists above a shape of 2, but a few thousand draws estimate it well only from about here.
_POSTERIOR_SHAPE = 7.0
# Outliers may raise the sd that scales the prior of sigma2 to this many median residuals.
_FENCE = 10


def default_priors(
    spectrum: Spectrum, X: np.ndarray, y: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Return the shape and scale of each hyper-prior, in the units of the data.

    An inverse-gamma all but rules out values far below its scale, so a fixed scale, or one taken
    from the variance of y, would swamp the noise of precise data.
    """
    sigma2, rho2, _ = maximize_evidence(spectrum)
    norms, singular = spectrum.summary.norms, spectrum.singular
    if spectrum.interpolates:
        noise, clear = np.var(y) if np.ptp(y) else y[0] ** 2, np.zeros(spectrum.rank, dtype=bool)
    else:
        freedom = spectrum.count - spectrum.rank
        noise = spectrum.rss / freedom
        clear = spectrum.rotated**2 > noise * stats.f.isf(1e-3 / spectrum.rank, 1, freedom)
        # A missing-value code would otherwise reach a robust fit through its prior.
        noise = min(noise, (_FENCE * _median_residual(X, y, spectrum.rank)) ** 2)

    # Too small a rho2 shrinks real effects away, while too large a one only shrinks less. So take
    # the most that is asked for: by the evidence; for the columns to explain y between them; and
    # by certain effects, which the evidence can sacrifice if their columns have tiny units.
    lengths = norms[:-1][norms[:-1] > 0]
    size = max(
        rho2,
        np.median((norms[-1] / lengths) ** 2) / len(lengths),
        np.mean((clear * spectrum.rotated / singular) ** 2),
    )
    effective = np.sum(singular**2 / (singular**2 + sigma2 / size))
    shape = max(1.0, _POSTERIOR_SHAPE - effective / 2)

    # sigma2's prior is worth one row with a tenth of the noise's sd.
    return {"sigma2": (0.5, float(noise / 200)), "rho2": (float(shape), float(shape * size))}


def likely_penalty(spectrum: Spectrum, priors: dict[str, tuple[float, float]]) -> float:
    """Return the ratio of sigma2 to rho2 that is most probable under these hyper-priors."""
    penalties = spectrum.log_penalties(step=0.2)
    sigma2 = spectrum.ridge_line(penalties)[0] * np.exp(np.linspace(-2, 2, 21))[:, None]
    pair = {"sigma2": sigma2, "rho2": sigma2 / np.exp(penalties)}
    log_prior = sum(-a * np.log(pair[name]) - b / pair[name] for name, (a, b) in priors.items())
    best = (spectrum.log_evidence(*pair.values()) + log_prior).max(axis=0).argmax()
    return float(np.exp(penalties[best]))


def _median_residual(X: np.ndarray, y: np.ndarray, rank: int) -> float:
    """Return the size of a residual from least squares on the half of the rows that fit best."""
    rows = np.argsort(y)[:: max(len(y) // max(2000, 10 * rank), 1)]
    X, y = X[rows], y[rows]
    X = X / np.maximum(np.abs(X).max(axis=0), np.finfo(float).tiny)
    half, misfits = (len(y) + rank + 1) // 2, np.abs(y - np.median(y))
    for _ in range(4):
        kept = np.argsort(misfits)[:half]
        misfits = np.abs(y - X @ np.linalg.lstsq(X[kept], y[kept])[0])
    # Ties can leave half of the rows with no residual, and then the others give the size.
    typical, rounding = np.sort(misfits)[half - 1], 1e-10 * np.abs(y[kept]).max()
    if typical > rounding:
        return float(typical)
    return float(np.median(misfits[misfits > rounding])) if misfits.max() > rounding else np.inf


def as_shape_and_scale(name: str, prior: Any, alternative: str) -> tuple[float, float]:
    """Check a hyper-prior given as the pair (a, b)."""
    if not isinstance(prior, tuple | list | np.ndarray) or len(prior) != 2:
        raise GVIError(
            f"{name} must be the (a, b) of an inverse-gamma, {alternative}, or None, got {prior!r}."
        )
    for part, value in zip("ab", prior, strict=True):
        check_number(f"The {part} of {name}", value)
    return float(prior[0]), float(prior[1])
