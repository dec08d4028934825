"""Feature maps: from the raw columns of X to the columns of a regression's design matrix.

Pass one as ``features=`` to a model factory, or call its ``fit`` to get a :class:`FeatureMap`
for use with :mod:`pymc_gvi.conjugate`. Each starts with a column of ones, named ``intercept``.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import combinations_with_replacement
from numbers import Integral, Number
from typing import Any, NoReturn, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from pymc_gvi.errors import GVIError, check_count
from pymc_gvi.inputs import Columns, as_matrix, row_index
from pymc_gvi.spreads import without_codes

__all__ = ["FeatureMap", "Fourier", "GaussianBasis", "Identity", "Polynomial"]

# A function of (numpy or pytensor.tensor, rows), so that one formula serves arrays and graphs.
Formula: TypeAlias = Callable[[Any, Any], Any]


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """A feature map that has learned from training rows, as ``fit`` returns it.

    Call it on any rows to get their features, with the centres and scaling of the
    training rows. The columns of a data frame are matched by name.

    Attributes
    ----------
    names : tuple of str
        The name of each feature.
    """

    names: tuple[str, ...]
    columns: Columns = field(repr=False)
    formula: Formula = field(repr=False)
    symbolic: bool = field(default=True, repr=False)

    def __call__(self, X: ArrayLike) -> Any:
        """Return the features of X, with shape (rows, features).

        Pandas input gives a data frame, with the same index and ``names`` as its columns. Anything
        else gives an array.
        """
        values = self.formula(np, as_matrix("X", X, self.columns)[0])
        if (index := row_index(X)) is None:
            return values
        # A Series that is one row is indexed by its columns.
        return pd.DataFrame(values, index if len(index) == len(values) else None, self.names)


class _Basis(ABC):
    def fit(self, X: ArrayLike, *, skip_codes: bool = True) -> FeatureMap:
        """Learn what the map needs from the training rows.

        Parameters
        ----------
        X : array_like or DataFrame
            The training rows. A 1-D input is one column.
        skip_codes : bool, default True
            Give values that lie far beyond the rest of their column no say in what is learnt.

        Returns
        -------
        FeatureMap
            A function from any rows to their features.
        """
        return fit_features(self, *as_matrix("X", X), skip_codes)

    def __call__(self, X: ArrayLike) -> NoReturn:
        raise GVIError(
            f"{self!r} has not seen the training rows. Call phi = {self!r}.fit(X), and then phi(X)."
        )

    @abstractmethod
    def _learn(self, X: np.ndarray, columns: Columns) -> tuple[Formula, list[str]]:
        """Return the formula and the names of the features that follow the intercept."""


@dataclass(frozen=True)
class Identity(_Basis):
    """An intercept, then the columns of X as they are."""

    def _learn(self, X: np.ndarray, columns: Columns) -> tuple[Formula, list[str]]:
        return _unchanged, list(columns.names)


@dataclass(frozen=True)
class Polynomial(_Basis):
    """An intercept, then every product of up to ``degree`` columns, interactions included.

    Parameters
    ----------
    degree : int
        The highest total power; 0 gives the intercept alone.
    standardize : bool, default True
        First subtract each column's training mean and divide by its training sd, so that the
        features do not depend on the units of X.
    """

    degree: int
    _: KW_ONLY
    standardize: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.degree, Integral) or self.degree < 0:
            raise GVIError(f"degree must be an integer of 0 or more, got {self.degree!r}.")

    def _learn(self, X: np.ndarray, columns: Columns) -> tuple[Formula, list[str]]:
        terms = [
            term
            for degree in range(1, self.degree + 1)
            for term in combinations_with_replacement(range(columns.size), degree)
        ]
        # Index 0 is a column of ones, which pads every term to the same number of factors.
        factors = np.zeros((len(terms), max(self.degree, 1)), dtype=int)
        for row, term in zip(factors, terms, strict=True):
            row[: len(term)] = np.add(term, 1)
        raw = columns.names
        names = [
            " ".join(raw[j] + f"^{power}" * (power > 1) for j, power in Counter(term).items())
            for term in terms
        ]
        shift, scale = (X.mean(axis=0), _spread(X)) if self.standardize else (0.0, 1.0)
        return partial(_products, shift, scale, factors), names


@dataclass(frozen=True, eq=False)
class GaussianBasis(_Basis):
    r"""An intercept, then a bump :math:`\exp(-\|(x - c) / w\|^2 / 2)` at each centre c.

    Parameters
    ----------
    centers : int or array_like
        The centres, one to a row, or how many to place. They are placed evenly over the range
        of a single column, and otherwise on training rows that lie far from each other.
    width : float or array_like, optional
        w in the units of X, for all columns or for each. The default is the median distance
        between neighbouring centres, with each column measured in its training sd.
    """

    centers: int | ArrayLike
    _: KW_ONLY
    width: ArrayLike | None = None

    def __post_init__(self) -> None:
        if isinstance(self.centers, Number):
            check_count("centers", self.centers)

    def _learn(self, X: np.ndarray, columns: Columns) -> tuple[Formula, list[str]]:
        scale = _spread(X)
        if not isinstance(self.centers, Integral):
            centers = as_matrix("centers", self.centers, columns)[0].copy()
        elif columns.size == 1 and int(self.centers) > 1:
            centers = np.linspace(X.min(axis=0), X.max(axis=0), int(self.centers))
        else:
            centers = X[_far_apart((X - X.mean(axis=0)) / scale, int(self.centers))]

        if self.width is not None:
            width = _per_column("width", self.width, columns)
        elif len(distinct := np.unique(centers, axis=0) / scale) > 1:
            width = scale * np.median(KDTree(distinct).query(distinct, k=[2])[0])
        else:
            width = scale
        return partial(_bumps, centers, width), [f"bump {k}" for k in range(len(centers))]


@dataclass(frozen=True, eq=False)
class Fourier(_Basis):
    r"""An intercept, then :math:`\sin(2 \pi k x / P)` and :math:`\cos(2 \pi k x / P)`.

    Each column x gets its own sines and cosines, with no interactions.

    Parameters
    ----------
    harmonics : int
        k runs from 1 to this.
    period : float or array_like, optional
        P in the units of X, for all columns or for each. By default x is measured from its
        training minimum and P is twice its range, so the two ends of the data need not match.
    """

    harmonics: int
    _: KW_ONLY
    period: ArrayLike | None = None

    def __post_init__(self) -> None:
        check_count("harmonics", self.harmonics)

    def _learn(self, X: np.ndarray, columns: Columns) -> tuple[Formula, list[str]]:
        if self.period is None:
            origin, period = X.min(axis=0), 2 * np.ptp(X, axis=0)
        else:
            origin, period = np.zeros(columns.size), _per_column("period", self.period, columns)
        if not period.all():
            raise GVIError(
                f"Column {columns.names[period.argmin()]!r} of X is constant, so it suggests no "
                "period. Drop it, or pass period."
            )
        source, harmonic = np.indices((columns.size, self.harmonics)).reshape(2, -1)
        raw = columns.names
        names = [
            f"{wave}{k + 1}({raw[j]})"
            for wave in ("sin", "cos")
            for j, k in zip(source, harmonic, strict=True)
        ]
        return partial(_waves, origin, source, 2 * np.pi * (harmonic + 1) / period[source]), names


def fit_features(
    features: Any, X: np.ndarray, columns: Columns, skip_codes: bool = True
) -> FeatureMap:
    """Fit whatever a factory accepts as ``features`` to checked training rows."""
    if len(X) == 0:
        raise GVIError("X has no rows for the features to learn from. Pass at least 1.")
    if features is None:
        return FeatureMap(columns.names, columns, _unchanged)
    if isinstance(features, FeatureMap):
        order = as_matrix("X", _table(np.arange(columns.size)[None], columns), features.columns)
        formula = partial(_reordered, features.formula, order[0][0].astype(int))
        return FeatureMap(features.names, columns, formula, features.symbolic)
    if isinstance(features, _Basis):
        inner, names = features._learn(without_codes(X) if skip_codes else X, columns)
        labelled = Columns(1 + len(names), ("intercept", *names))
        return FeatureMap(labelled.names, columns, partial(_with_intercept, inner))
    if isinstance(features, type):
        raise GVIError(f"features is a class. Pass an instance, such as {features.__name__}(...).")
    if hasattr(features, "fit") and hasattr(features, "transform"):
        transformer = deepcopy(features)
        transformer.fit(_table(without_codes(X) if skip_codes else X, columns))
        function = partial(_transform, transformer, columns)
        return _from_function(function, X, columns, _transformer_names(transformer))
    if callable(features):
        return _from_function(features, X, columns, None)
    raise GVIError(
        "features must be a map from pymc_gvi.features, a scikit-learn transformer, a function "
        f"or None, got {features!r}."
    )


def _from_function(
    function: Callable[..., Any], X: np.ndarray, columns: Columns, labels: tuple[str, ...] | None
) -> FeatureMap:
    design, found = _evaluate(function, None, X)
    formula = partial(_opaque, function, found)
    half = max(len(X) // 2, min(len(X), 2))
    # Loose enough for a map that works in single precision.
    if not np.all(np.abs(formula(np, X[:half]) - design[:half]) <= 1e-5 * np.abs(design).max(0)):
        raise GVIError(
            "features gives a row other values when the rest of X changes, as x - x.mean() does, "
            "so new rows would be mapped differently. Compute such statistics once, outside the "
            "function, or use a scikit-learn transformer."
        )
    labels = labels if labels and len(labels) == found.size else None
    names = Columns(found.size, found.labels or labels).names
    return FeatureMap(names, columns, formula, symbolic=False)


def _evaluate(
    function: Callable[..., Any], like: Columns | None, X: np.ndarray
) -> tuple[np.ndarray, Columns]:
    # The copy protects the model's data from a function that works in place.
    design, found = as_matrix("features(X)", function(X.copy()), like)
    if len(design) != len(X):
        raise GVIError(
            f"features returned shape {design.shape} for {len(X)} rows of X. It must return "
            "shape (rows, features)."
        )
    return design, found


def _transformer_names(transformer: Any) -> tuple[str, ...] | None:
    steps = [step for _, step in getattr(transformer, "steps", [("only", transformer)])]
    if all(hasattr(step, "get_feature_names_out") for step in steps):
        return tuple(transformer.get_feature_names_out())
    return None


def _table(X: np.ndarray, columns: Columns) -> np.ndarray | pd.DataFrame:
    return X.copy() if columns.labels is None else pd.DataFrame(X, columns=list(columns.labels))


def _transform(transformer: Any, columns: Columns, X: np.ndarray) -> Any:
    return transformer.transform(_table(X, columns))


def _spread(X: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1.0)


def _per_column(name: str, given: ArrayLike, columns: Columns) -> np.ndarray:
    values = as_matrix(name, given, None if np.size(given) == 1 else columns)[0]
    if len(values) != 1 or (values <= 0).any():
        raise GVIError(f"{name} must be a number above 0, or one per column of X, got {given!r}.")
    return np.full(columns.size, values[0])


def _far_apart(points: np.ndarray, count: int) -> list[int]:
    """Pick the row nearest the origin, then each time the row farthest from all picked."""
    picked = [int(np.linalg.norm(points, axis=1).round(9).argmin())]
    gap = np.full(len(points), np.inf)
    while len(picked) < count:
        # Rounding breaks the ties of gridded data in the same way whatever its units.
        gap = np.minimum(gap, np.linalg.norm(points - points[picked[-1]], axis=1).round(9))
        if not gap.any():
            raise GVIError(
                f"centers is {count}, but X has only {len(picked)} distinct rows to place them "
                "on. Ask for fewer, or pass the centres themselves."
            )
        picked.append(int(gap.argmax()))
    return picked


def _unchanged(xp: Any, X: Any) -> Any:
    return X


def _opaque(function: Callable[..., Any], like: Columns, xp: Any, X: np.ndarray) -> np.ndarray:
    return _evaluate(function, like, X)[0]


def _reordered(formula: Formula, order: np.ndarray, xp: Any, X: Any) -> Any:
    return formula(xp, X[:, order])


def _with_intercept(formula: Formula, xp: Any, X: Any) -> Any:
    return xp.concatenate([xp.ones_like(X[:, :1]), formula(xp, X)], axis=1)


def _products(shift: ArrayLike, scale: ArrayLike, factors: np.ndarray, xp: Any, X: Any) -> Any:
    padded = _with_intercept(_unchanged, xp, (X - shift) / scale)
    return xp.prod(padded[:, factors], axis=2)


def _bumps(centers: np.ndarray, width: np.ndarray, xp: Any, X: Any) -> Any:
    return xp.exp(-xp.sum(((X[:, None, :] - centers) / width) ** 2, axis=2) / 2)


def _waves(origin: np.ndarray, source: np.ndarray, frequency: np.ndarray, xp: Any, X: Any) -> Any:
    angle = (X - origin)[:, source] * frequency
    return xp.concatenate([xp.sin(angle), xp.cos(angle)], axis=1)
