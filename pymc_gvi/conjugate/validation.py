"""Cross-validation: the hyperparameters that best predict held-out rows."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg, optimize

from pymc_gvi.conjugate.linear import GaussianLinear
from pymc_gvi.conjugate.spectrum import Spectrum, graded_svd
from pymc_gvi.conjugate.tuned import Tuned, best_index
from pymc_gvi.errors import ConvergenceWarning, GVIError
from pymc_gvi.inputs import as_data, as_matrix, check_same_order, row_index

# From penalties to each row's held-out error and variance / sigma2, both (rows, penalties).
HeldOut: TypeAlias = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

# The most values of (rows, penalties) held at once.
_CHUNK = 2**22


@dataclass(frozen=True, eq=False)
class CrossValidation(Tuned):
    """The result of :func:`cross_validate`.

    Attributes
    ----------
    sigma2, rho2 : float
        The chosen noise variance and prior variance.
    posterior : GaussianLinear
        The posterior from all rows, given those two.
    scores : DataFrame
        For each penalty tried: ``sigma2``, ``rho2``, and the held-out rows' mean ``log_score``
        and mean ``squared_error``.
    """

    scores: pd.DataFrame = field(repr=False)


def cross_validate(
    X: ArrayLike,
    y: ArrayLike,
    *,
    folds: int | ArrayLike | None = None,
    penalties: ArrayLike | None = None,
    score: Literal["log_score", "squared_error"] = "log_score",
) -> CrossValidation:
    """Choose ``sigma2`` and ``rho2`` by how well they predict held-out rows.

    The search is over the penalty ``sigma2 / rho2``, which is ridge regression's lambda. At each
    penalty, ``sigma2`` is the value that gives the held-out rows the highest density.

    Parameters
    ----------
    X : array_like or DataFrame
        Features, with shape (rows, features). Their coefficients share the prior N(0, rho2).
    y : array_like
        One value per row.
    folds : int or array_like, optional
        By default, exact leave-one-out from a single decomposition. An integer k puts row i in
        fold ``i % k``. One label per row gives any other split, such as by group or by period.
    penalties : array_like, optional
        The candidates. By default every positive value is one.
    score : {"log_score", "squared_error"}
        Seek the highest held-out log density, or the lowest held-out squared error.

    Returns
    -------
    CrossValidation
        With ``sigma2``, ``rho2``, ``posterior``, ``mean``, ``cov``, ``log_evidence``,
        ``predict``, ``sample`` and ``scores``.

    Warns
    -----
    ConvergenceWarning
        If the best penalty is the smallest or the largest tried, or y is fitted exactly.
    """
    if score not in ("log_score", "squared_error"):
        raise GVIError(f"score must be 'log_score' or 'squared_error', got {score!r}.")
    design, targets, _ = as_data(X, y, min_rows=2)
    spectrum = Spectrum.of(design, targets)
    spectrum.check_scale()
    if folds is None:
        held_out = _leave_one_out(design, targets, spectrum)
    else:
        check_same_order({"X": row_index(X), "y": row_index(y), "folds": row_index(folds)})
        held_out = _k_fold(design, targets, _fold_numbers(folds, len(targets)))

    def table(candidates: np.ndarray) -> pd.DataFrame:
        chunks = min(len(candidates), 1 + len(candidates) * len(targets) // _CHUNK)
        return pd.concat([_scores(held_out, part) for part in np.array_split(candidates, chunks)])

    def merit(scores: pd.DataFrame) -> np.ndarray:
        values = scores[score].to_numpy()
        return len(targets) * (values if score == "log_score" else -np.log(values) / 2)

    grid = np.exp(spectrum.log_penalties(0.25)) if penalties is None else _candidates(penalties)
    scores = table(grid)
    index = best_index(merit(scores))
    best, interior = scores.iloc[[index]], 0 < index < len(grid) - 1
    if interior and penalties is None:
        peak = optimize.minimize_scalar(
            lambda step: -merit(table(grid[[index]] * np.exp(step)))[0], bounds=(-0.25, 0.25)
        )
        best = table(grid[[index]] * np.exp(peak.x))
        scores = pd.concat([scores, best]).sort_index()

    if spectrum.interpolates and spectrum.count > spectrum.rank:
        _warn("The features fit y exactly, so sigma2 is 0 and the error bars leave out all noise.")
    elif not interior and len(grid) > 1:
        end, effect = ("smallest", "not at all") if index == 0 else ("largest", "to 0")
        _warn(
            f"The best penalty is the {end} tried, {grid[index]:.3g}, so it does not determine "
            + (
                f"rho2: the score prefers the coefficients shrunk {effect}."
                if penalties is None
                else "rho2: a better one may lie beyond the range of penalties."
            )
        )
    sigma2, rho2 = best["sigma2"].item(), best["rho2"].item()
    posterior = GaussianLinear(0.0, rho2, np.sqrt(sigma2)).update(X, y)
    return CrossValidation(sigma2, rho2, posterior, scores)


def _warn(cause: str) -> None:
    remedy = "full_bayes averages over the hyperparameters instead."
    warnings.warn(f"{cause} {remedy}", ConvergenceWarning, stacklevel=3)


def _scores(held_out: HeldOut, penalties: np.ndarray) -> pd.DataFrame:
    error, variance = held_out(penalties)
    sigma2 = np.mean(error**2 / variance, axis=0)
    columns = {
        "sigma2": sigma2,
        "rho2": sigma2 / penalties,
        "log_score": -(1 + np.log(2 * np.pi * sigma2 * variance).mean(axis=0)) / 2,
        "squared_error": np.mean(error**2, axis=0),
    }
    return pd.DataFrame(columns, index=pd.Index(penalties, name="penalty"))


def _leave_one_out(X: np.ndarray, y: np.ndarray, spectrum: Spectrum) -> HeldOut:
    """Use ``held-out error = residual / (1 - leverage)``, with neither found by subtraction."""
    Q = linalg.qr(X[:, spectrum.summary.reduced.independent], mode="economic")[0]
    rotation, singular, _ = graded_svd(Q.T @ X)
    U = Q @ rotation
    rotated, squares = U.T @ y, U**2
    slack = 1 - squares.sum(axis=1, keepdims=True)
    # A row that least squares must fit exactly has only rounding left in both terms.
    free = slack > spectrum.summary.rounding
    slack, residual = slack * free, (y - U @ rotated)[:, None] * free

    def held_out(penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shrinkage = penalties / (singular[:, None] ** 2 + penalties)
        variance = 1 / (slack + squares @ shrinkage)
        return (residual + U @ (rotated[:, None] * shrinkage)) * variance, variance

    return held_out


def _k_fold(X: np.ndarray, y: np.ndarray, numbers: np.ndarray) -> HeldOut:
    tests = [np.flatnonzero(numbers == k) for k in range(numbers.max() + 1)]
    fits = [Spectrum.of(np.delete(X, rows, axis=0), np.delete(y, rows)) for rows in tests]

    def held_out(penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = np.empty((2, len(y), len(penalties)))
        for rows, fit in zip(tests, fits, strict=True):
            mean[rows], variance[rows] = fit.predict(X[rows], penalties)
        return y[:, None] - mean, variance

    return held_out


def _fold_numbers(folds: int | ArrayLike, count: int) -> np.ndarray:
    if isinstance(folds, Integral) and 2 <= int(folds) <= count:
        return np.arange(count) % int(folds)
    if np.shape(folds) != (count,):
        got = repr(folds) if np.ndim(folds) == 0 else f"shape {np.shape(folds)}"
        raise GVIError(
            f"folds must be an integer from 2 to {count}, one label for each of the {count} rows, "
            f"or None for leave-one-out, got {got}."
        )
    numbers, labels = pd.factorize(np.asarray(folds))
    if len(labels) < 2 or (numbers < 0).any():
        raise GVIError("folds must give every row a label, and hold at least two different ones.")
    return numbers


def _candidates(penalties: ArrayLike) -> np.ndarray:
    values = np.unique(as_matrix("penalties", penalties)[0])
    if values.size == 0 or values[0] <= 0:
        raise GVIError(f"penalties must be one or more numbers above 0, got {penalties!r}.")
    return values
