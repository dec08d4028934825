"""Turn what users pass as data or as a Gaussian prior into checked arrays of floats."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import combinations
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.linalg import lapack

from pymc_gvi.errors import GVIError, quoted

Labels: TypeAlias = tuple[Hashable, ...]

#: The most coefficients with a dense covariance, which then takes 0.8 GB.
MAX_DENSE = 10_000

_NUMERIC_OBJECTS = {"boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"}


class Columns(NamedTuple):
    """How many columns a table has, and their labels if it came with any."""

    size: int
    labels: Labels | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Distinct strings for coords: the labels, or ``x0``, ``x1`` and so on."""
        names: dict[str, None] = {}
        for label in self.labels or [f"x{j}" for j in range(self.size)]:
            name, repeat = str(label), 0
            while name in names:
                repeat += 1
                name = f"{label}.{repeat}"
            names[name] = None
        return tuple(names)


def as_matrix(name: str, table: Any, like: Columns | None = None) -> tuple[np.ndarray, Columns]:
    """Return a table as finite floats of shape (rows, columns), and its columns.

    The columns are put in the order of ``like`` where both have labels. A 1-D input is one
    column, unless ``like`` has several, when it is one row.
    """
    table = as_pandas(table)
    labels = tuple(table.columns) if isinstance(table, pd.DataFrame) else None
    if labels and like and like.labels:
        _order(name, Columns(len(labels), labels), like)  # before any text in a spare column
    values = _floats(name, table)
    if values.ndim > 2:
        raise GVIError(f"{name} must have shape (rows, columns), got {values.shape}. Reshape it.")
    if values.ndim < 2:
        is_row = like is not None and like.size == values.size > 1
        values = values.reshape((1, -1) if is_row else (-1, 1))
        if isinstance(table, pd.Series):
            labels = _row_labels(table) if is_row else _column_label(table)
    if values.shape[1] == 0:
        raise GVIError(f"{name} has no columns. Pass at least one.")
    columns = Columns(values.shape[1], labels)
    _check_finite(name, values, columns)
    if like is None:
        return values, columns
    return values[:, _order(name, columns, like)], Columns(like.size, like.labels or labels)


def as_data(
    X: Any, y: Any, like: Columns | None = None, *, min_rows: int = 1
) -> tuple[np.ndarray, np.ndarray, Columns]:
    """Return X as a matrix, y as a vector with one value per row, and the columns of X."""
    targets = _floats("y", y)
    if targets.ndim > 2 or (targets.ndim == 2 and targets.shape[1] != 1):
        raise GVIError(f"y must hold one value per row, got shape {targets.shape}. Pass a column.")
    _check_finite("y", targets.reshape(-1, 1), Columns(1))
    if like is None and targets.size == 1 and (shape := _floats("X", X).shape)[1:] == ():
        like = Columns(shape[0] if shape else 1)
    design, columns = as_matrix("X", X, like)
    if len(design) != targets.size:
        raise GVIError(
            f"X has {len(design)} rows but y has {targets.size} values. "
            "Pass one value of y for each row of X."
        )
    if len(design) < min_rows:
        raise GVIError(f"X and y have {len(design)} rows. Pass at least {min_rows}.")
    check_same_order({"X": row_index(X), "y": row_index(y)})
    return design, targets.ravel(), columns


def row_index(given: Any) -> pd.Index | None:
    if isinstance(given, xr.DataArray) and given.ndim:
        return given.indexes.get(given.dims[0])
    return given.index if isinstance(given, pd.DataFrame | pd.Series) else None


def check_same_order(indexes: Mapping[str, pd.Index | None]) -> None:
    """Refuse labelled inputs that were sorted, shuffled or filtered apart from each other."""
    known = {name: index for name, index in indexes.items() if index is not None}
    for (first, one), (second, other) in combinations(known.items(), 2):
        if len(one) != len(other) or one.equals(other):
            continue
        if set(one) == set(other):
            raise GVIError(
                f"{first} and {second} have the same row labels in different orders. Sort them "
                "alike to pair the rows by label, or pass arrays to pair them by position."
            )
        # An index that was reset says nothing of which rows it holds.
        is_reset = any(x.equals(pd.RangeIndex(len(x))) for x in (one, other))
        if not is_reset and not set(one).isdisjoint(other):
            raise GVIError(
                f"{first} and {second} share only some row labels: "
                f"{_some(one.symmetric_difference(other, sort=False))} are in one alone. Drop the "
                "same rows from both, or pass arrays to pair them by position."
            )


def prior_columns(mean: Any, cov: Any, cov_name: str) -> Columns | None:
    """Return the coefficients that a prior describes, or None if it suits any number of them."""
    found = [
        Columns(len(values), _row_labels(given))
        for name, given in (("mean", mean), (cov_name, cov))
        if (values := _floats(name, given)).ndim
    ]
    if not found:
        return None
    if found[0].size != found[-1].size or found[0].size == 0:
        raise GVIError(
            f"mean describes {found[0].size} coefficients and {cov_name} describes "
            f"{found[-1].size}. Give each one entry per coefficient, or a scalar."
        )
    return Columns(found[0].size, found[0].labels or found[-1].labels)


def as_mean(mean: Any, like: Columns) -> np.ndarray:
    """Return a scalar or a vector as one prior mean per coefficient."""
    values = _floats("mean", mean)
    if values.shape[1:] not in ((), (1,)):
        raise GVIError(f"mean must be a scalar or a vector, got shape {values.shape}.")
    return _per_coefficient("mean", mean, values, like)


def check_dense(size: int) -> None:
    if size > MAX_DENSE:
        raise GVIError(
            f"There are {size} coefficients, and a dense covariance holds at most {MAX_DENSE}. Fit "
            "a factory's model by gvi.sample, and give it variances or both hyper-priors."
        )


def as_root(name: str, cov: Any, like: Columns) -> np.ndarray:
    """Return the sds of independent coefficients, or the Cholesky factor of correlated ones."""
    if (values := _floats(name, cov)).ndim == 2:
        root = as_covariance(name, cov, like)[1]
        return root if np.tril(root, -1).any() else root.diagonal().copy()
    return _sds(name, _per_coefficient(name, cov, values, like), like)


def as_covariance(name: str, cov: Any, like: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return a variance, variances or a covariance as a matrix and its lower Cholesky factor."""
    values = _floats(name, cov)
    check_dense(like.size)
    if values.ndim < 2:
        matrix = np.diag(_per_coefficient(name, cov, values, like))
    elif values.shape != (like.size, like.size):
        raise GVIError(
            f"{name} has shape {values.shape} for {like.size} coefficients. Pass a scalar, "
            f"{like.size} variances or a {like.size} x {like.size} matrix."
        )
    else:
        rows = _order(name, Columns(like.size, _row_labels(cov)), like)
        labelled = isinstance(cov, pd.DataFrame) and _row_labels(cov) is not None
        matrix = as_matrix(name, cov if labelled else values, like)[0][rows]

    labels, sd = _coefficient_labels(like), _sds(name, np.diag(matrix), like)
    if (bad := np.abs(matrix - matrix.T) > 1e-6 * np.outer(sd, sd)).any():
        raise GVIError(
            f"{name} is not symmetric in rows {_some(labels[bad.any(axis=1)])}. "
            "Pass the covariance itself, not a Cholesky factor."
        )
    matrix = matrix / 2 + matrix.T / 2
    factor, failed = lapack.dpotrf(matrix, lower=True)
    # Rounding can leave a singular matrix with a tiny positive pivot.
    singular = np.diag(factor) < sd * np.sqrt(like.size * np.finfo(float).eps)
    if failed or singular.any():
        row = labels[failed - 1 if failed else singular.argmax()]
        raise GVIError(
            f"{name} is not positive definite: row and column {row!r} leave no variance given "
            "those before them. Weaken the correlations, or add to the diagonal."
        )
    return matrix, factor


def _coefficient_labels(like: Columns) -> np.ndarray:
    return np.array(like.names if like.labels else range(like.size), dtype=object)


def _sds(name: str, variances: np.ndarray, like: Columns) -> np.ndarray:
    if (bad := variances <= 0).any():
        raise GVIError(
            f"{name} is not positive definite: the variance in rows "
            f"{_some(_coefficient_labels(like)[bad])} is not above 0. Give every coefficient a "
            "positive variance."
        )
    return np.sqrt(variances)


def _per_coefficient(name: str, given: Any, values: np.ndarray, like: Columns) -> np.ndarray:
    if not np.isfinite(values).all():
        where = f" in rows {_some(np.flatnonzero(~np.isfinite(values)).tolist())}"
        raise GVIError(
            f"{name} is NaN or infinite{where if values.ndim else ''}. Pass finite numbers; "
            "a large variance gives a nearly flat prior."
        )
    if values.ndim == 0:
        return np.full(like.size, values)
    if values.size != like.size:
        raise GVIError(
            f"{name} has {values.size} entries for {like.size} coefficients "
            f"({_some(like.names)}). Pass one for each, or a scalar."
        )
    return values.flatten()[_order(name, Columns(like.size, _row_labels(given)), like)]


def _floats(name: str, given: Any) -> np.ndarray:
    given = as_pandas(given)
    if sparse.issparse(given):
        given = given.toarray()
    if isinstance(given, np.ma.MaskedArray):
        given = np.ma.filled(given.astype(float), np.nan)
    if isinstance(given, pd.DataFrame | pd.Series):
        frame, shape = pd.DataFrame(given), given.shape
    else:
        values = _rectangular(name, given)
        if values.dtype == object and not values.ndim and not pd.api.types.is_scalar(values.item()):
            raise GVIError(
                f"{name} must hold numbers, got a {type(given).__name__}. Pass an array, a list or "
                "a data frame."
            )
        if values.dtype.kind in "biuf":
            return values.astype(float, copy=False)
        if values.dtype.kind in "SU":  # One string turns a whole list to text: find its column.
            values = np.asarray(given, dtype=object)
        frame = pd.DataFrame(values.reshape(len(np.atleast_1d(values)), -1))
        shape = values.shape
    if bad := [label for label, column in frame.items() if not is_numeric(column)]:
        where = f" in columns {_some(bad)}" if len(shape) > 1 else ""
        raise GVIError(
            f"{name} holds text or other values that are not real numbers{where}. Drop them, or "
            "convert them to numbers: with pandas.get_dummies for a category, to days from a "
            "fixed date for a date, or to a group's position among its labels for an index."
        )
    return frame.to_numpy(dtype=float, na_value=np.nan).reshape(shape)


def _rectangular(name: str, given: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(given)
    except ValueError as error:
        raise GVIError(f"{name} has rows of unequal length. Give each the same columns.") from error


def is_numeric(column: pd.Series) -> bool:
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in _NUMERIC_OBJECTS
    return column.dtype.kind in "biuf"


def _row_labels(given: Any) -> Labels | None:
    given = as_pandas(given)
    index = row_index(given)
    return None if index is None or index.equals(pd.RangeIndex(len(index))) else tuple(index)


def _column_label(series: pd.Series) -> Labels | None:
    # A row taken from a one-column frame is named after the row, and indexed by the column.
    return (series.name,) if isinstance(series.name, str) and len(series) > 1 else None


def _order(name: str, found: Columns, like: Columns) -> slice | list[int]:
    """Return the index that puts the columns ``found`` in the order of ``like``."""
    if found.labels is None or like.labels is None or found.labels == like.labels:
        if found.size != like.size:
            raise GVIError(
                f"{name} has {found.size} columns, but {like.size} are expected "
                f"({_some(like.names)}). Pass shape (rows, {like.size})."
            )
        return slice(None)
    missing = [label for label in like.labels if label not in found.labels]
    unknown = [label for label in found.labels if label not in like.labels]
    if missing or unknown:
        faults = [f"lacks {_some(missing)}"] * bool(missing)
        faults += [f"has the unknown {_some(unknown)}"] * bool(unknown)
        raise GVIError(f"{name} {' and '.join(faults)}. Pass exactly {_some(like.labels)}.")
    if not found.size == like.size == len(set(like.labels)):
        raise GVIError(
            f"{name} cannot be matched by name, since names repeat. Make them distinct, or keep "
            f"the order {_some(like.labels)}."
        )
    return [found.labels.index(label) for label in like.labels]


def _check_finite(name: str, values: np.ndarray, columns: Columns) -> None:
    finite = np.isfinite(values)
    if finite.all():
        return
    where = f"rows {_some(np.flatnonzero(~finite.all(axis=1)).tolist())} (counting from 0)"
    if columns != Columns(1):
        labels = columns.labels or range(columns.size)
        where += f", columns {_some(labels[j] for j in np.flatnonzero(~finite.all(axis=0)))}"
    raise GVIError(f"{name} is NaN or infinite in {where}. Drop or fill those values.")


def _some(items: Iterable[object], limit: int = 10) -> str:
    listed = list(items)
    return quoted(listed[:limit]) + f" and {len(listed) - limit} more" * (len(listed) > limit)


def as_column(argument: str, column: Any, name: str, labels: pd.Index | int) -> pd.Series:
    """Return a value for each row of ``name``, given those rows' labels or their number."""
    count = len(labels) if isinstance(labels, pd.Index) else labels
    column = as_pandas(column)
    if not isinstance(column, pd.Series | pd.Categorical | pd.CategoricalIndex | list):
        column = np.asarray(column)
    if np.shape(column) != (count,):
        raise GVIError(
            f"{argument} has shape {np.shape(column)}, but {name!r} has {count} rows. "
            "Pass one value for each row, or a dict of those by observed variable."
        )
    return pd.Series(in_order_of(argument, column, labels) if np.ndim(labels) else column)


def in_order_of(name: str, column: Any, labels: pd.Index) -> Any:
    """Match a column to rows by its index, if it has one that holds their labels."""
    index = row_index(column)
    if index is not None and index.is_unique and labels.is_unique and set(index) == set(labels):
        return column.iloc[index.get_indexer(labels)]
    check_same_order({name: index, "the model's rows": labels})
    return column


def as_pandas(given: Any) -> Any:
    """Return a labelled table or column of any library as one of pandas, and the rest as it is."""
    if isinstance(given, xr.DataArray):
        is_labelled = given.ndim in (1, 2) and given.dims[-1] in given.coords
        return given.to_pandas() if is_labelled else given.to_numpy()
    library = type(given).__module__.partition(".")[0]
    if library in ("pyarrow", "dask", "dask_expr"):
        return given.to_pandas() if library == "pyarrow" else given.compute()
    if isinstance(given, pd.DataFrame | pd.Series):
        return given
    table = nw.from_native(given, allow_series=True, pass_through=True)
    table = table.collect() if isinstance(table, nw.LazyFrame) else table
    if isinstance(table, nw.Series):
        return _as_series(table)
    if isinstance(table, nw.DataFrame):
        return pd.DataFrame({name: _as_series(table.get_column(name)) for name in table.columns})
    return given


def _as_series(column: nw.Series) -> pd.Series:
    values = column.to_numpy()
    if isinstance(column.dtype, nw.Enum):
        values = pd.Categorical(values, column.drop_nulls().unique().sort().to_list(), ordered=True)
    return pd.Series(values, name=column.name or None)


def joined(argument: str, columns: list[pd.Series]) -> pd.Series:
    """Put columns of labels end to end. Ordered categories keep their order."""
    orders = [x.cat.categories for x in columns if getattr(x.dtype, "ordered", False)]
    if not orders:
        return pd.concat(columns)
    longest = max(orders, key=len)
    if not all(longest[longest.isin(x)].equals(x) for x in orders):
        raise GVIError(
            f"The categories of {argument} differ between variables. Give them the same."
        )
    return pd.concat([x.astype(object) for x in columns]).astype(pd.CategoricalDtype(longest, True))


def label_text(label: Any) -> str:
    """Write a label so that equal numbers read alike, whatever their type.

    One missing value or one fraction turns a column of whole numbers into floats.
    """
    if isinstance(label, Number) and not isinstance(label, bool) and not label % 1:  # type: ignore[operator]
        return str(int(label))  # type: ignore[call-overload]
    is_single = isinstance(label, float) and abs(label) < 1e30 and float(np.float32(label)) == label
    return str(np.float32(label) if is_single else label)


def as_counts(column: Any, name: str) -> np.ndarray:
    counts = as_matrix("sample_weight", column, Columns(1))[0].ravel()
    if counts.min() < 0 or not counts.any():
        raise GVIError(f"sample_weight is negative or all zero for {name!r}. Pass counts.")
    return counts
