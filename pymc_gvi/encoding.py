"""Read a data frame as it comes into columns of numbers, for the estimators."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inputs import is_numeric, label_text

#: A column of labels names the rows if this share of them are distinct, and at least this many.
MOST_DISTINCT, MANY = 0.9, 20


def label_columns(frame: pd.DataFrame) -> list[str]:
    """Name the columns that hold categories."""
    labels = [name for name, column in frame.items() if not is_numeric(column)]
    for name in labels:
        if pd.api.types.infer_dtype(frame[name]).startswith(("date", "time", "period")):
            raise GVIError(
                f"The column {name!r} of X has dates or times. Convert them to numbers, such as "
                "days from a fixed date."
            )
        if (count := frame[name].nunique()) > max(MOST_DISTINCT * len(frame), MANY):
            raise GVIError(
                f"The column {name!r} of X has {count} different labels in {len(frame)} rows, as "
                "an ID has, and would take the other columns' effects. Drop it, or convert it to "
                "numbers if it is those or dates as text."
            )
    return labels


def as_numbers_and_labels(frame: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Return floats, and text in the columns of ``labels``. Missing values stay."""
    columns = {}
    for name, column in frame.items():
        values = column.astype(object)
        if name in labels:
            columns[name] = values.where(column.notna(), "missing").map(label_text).to_numpy(object)
        elif is_numeric(column) or is_numeric(values):
            columns[name] = column.to_numpy(float, na_value=np.nan)
        else:
            raise GVIError(f"The column {name!r} of X was fitted as numbers. Pass numbers in it.")
    return pd.DataFrame(columns)


def encoder(columns: list[str], labels: list[str]) -> ColumnTransformer:
    """Fill a missing number with the median and mark it, and give each category a column."""
    numbers = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
    dummies = OneHotEncoder(
        handle_unknown="ignore", sparse_output=False, feature_name_combiner=partial(_dummy, columns)
    )
    is_label = np.isin(columns, labels)
    parts = [("numbers", numbers, ~is_label), ("labels", dummies, is_label)]
    return ColumnTransformer(parts, verbose_feature_names_out=False).set_output(transform="default")


def warn_of_unknown(fitted: ColumnTransformer, table: pd.DataFrame, labels: list[str]) -> None:
    for i, name in enumerate(labels):
        if unknown := sorted(set(table[name]) - set(fitted["labels"].categories_[i])):
            warnings.warn(
                f"The column {name!r} has categories that were not fitted, such as "
                f"{quoted(unknown[:5])}. Their rows get no effect of it. Check their spelling.",
                stacklevel=4,
            )


def _dummy(columns: list[str], column: str, label: str) -> str:
    """Name a category's column, in another way if another column could have that name."""
    name = f"{column}_{label}"
    is_taken = any(len(x) > len(column) and f"{name}_".startswith(f"{x}_") for x in columns)
    return f"{column}={label}" if is_taken else name
