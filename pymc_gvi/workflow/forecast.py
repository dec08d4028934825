"""Match the labels of a forecast to the steps of a fitted series."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pymc_gvi.errors import GVIError


def steps_of(dim: str, fitted: Sequence, labels: Sequence, places: np.ndarray) -> np.ndarray:
    """Return the step that each label stands for. New ones, with a place of -1, follow the last."""
    new = [label for label, place in zip(labels, places, strict=True) if place < 0]
    if new and not _follows(pd.Index(list(fitted)), pd.Index([*fitted, *new])):
        raise GVIError(
            f"The new labels of {dim!r}, from {new[0]}, do not go on from the last fitted one, "
            f"{fitted[-1]}, in equal steps. A series is forecast a step at a time, so pass "
            "every step up to the last that you want, in order."
        )
    return np.where(places < 0, len(fitted) - 1 + np.cumsum(places < 0), places)


def _follows(fitted: pd.Index, whole: pd.Index) -> bool:
    """Say whether numbers or dates go on as they began. Other labels have no order to check."""
    if fitted.inferred_type == "date":
        fitted, whole = pd.to_datetime(fitted), pd.to_datetime(whole)
    if isinstance(whole, pd.PeriodIndex):
        fitted, whole = pd.Index(fitted.asi8), pd.Index(whole.asi8)
    is_dated = isinstance(fitted, pd.DatetimeIndex)
    if not (is_dated or fitted.dtype.kind in "iuf") or not fitted.is_monotonic_increasing:
        return True
    if not (isinstance(whole, pd.DatetimeIndex) if is_dated else whole.dtype.kind in "iuf"):
        return False
    if is_dated and (frequency := pd.DatetimeIndex(fitted, freq="infer").freq):
        return bool((pd.date_range(whole[0], periods=len(whole), freq=frequency) == whole).all())
    # Uneven steps, such as trading days, may be a little longer than any before.
    old, new = np.split(np.diff(whole.to_numpy()).astype(float), [len(fitted) - 1])
    if np.allclose(old, old[0]):
        return bool(np.allclose(new, old[0]))
    return bool(np.all((new > 0) & (new <= 1.5 * old.max())))
