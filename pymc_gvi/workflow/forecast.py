"""Match the labels of a forecast to the steps of a fitted series."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pymc_gvi.errors import GVIError
from pymc_gvi.times import all_readings, ambiguity, readings


def steps_of(dim: str, fitted: Sequence, labels: Sequence, places: np.ndarray) -> np.ndarray:
    """Return the step that each label stands for. New ones, with a place of -1, follow the last."""
    new = [label for label, place in zip(labels, places, strict=True) if place < 0]
    fitted = list(fitted)
    # The new labels must not sway the reading of the old ones, or a gap could make its own excuse.
    olds = readings(fitted) or [pd.Index(fitted)]
    faults = {_fault(fitted, new, old) for old in olds} if new else {None}
    if None in faults and len(faults) > 1:
        raise ambiguity(f"The labels of {dim!r}")
    if fault := faults.pop():
        raise GVIError(f"The labels of {dim!r} {fault}")
    return np.where(places < 0, len(fitted) - 1 + np.cumsum(places < 0), places)


def _fault(fitted: list, new: list, old: pd.Index) -> str | None:
    """Say how numbers or dates fail to go on as they began. Other labels have no order to check."""
    alike = (x for x in all_readings(fitted + new) if x[: len(old)].equals(old))
    whole = next(alike, pd.Index(fitted + new))
    if old.dtype.kind not in "iufM":
        return None
    is_zoned = bool(getattr(fitted[0], "tzinfo", None))
    if not (pd.to_datetime(fitted, utc=True) if is_zoned else old).is_monotonic_increasing:
        return (
            "are not in the order of time, and a series is forecast from its last row. Sort the "
            "data, oldest first, and fit again."
        )
    is_alike = (whole.dtype.kind == "M") == (old.dtype.kind == "M") and whole.dtype.kind in "iufM"
    # Hours are even across a change of the clocks, and days are even on the wall.
    if is_alike and is_zoned and old.normalize().has_duplicates:
        whole = pd.to_datetime(fitted + new, utc=True).tz_localize(None)
    if is_alike and _follows(whole, len(old)):
        return None
    return (
        f"from {new[0]} do not go on from the last fitted one, {fitted[-1]}, in equal steps. A "
        "series is forecast a step at a time, so pass every step up to the last that you want, "
        "in order."
    )


def _follows(whole: pd.Index, count: int) -> bool:
    frequency = whole.dtype.kind == "M" and pd.DatetimeIndex(whole[:count], freq="infer").freq
    if frequency:
        return bool((pd.date_range(whole[0], periods=len(whole), freq=frequency) == whole).all())
    # Uneven steps, such as trading days, may be a little longer than any before.
    old, new = np.split(np.diff(whole.to_numpy()).astype(float), [count - 1])
    if np.allclose(old, old[0]):
        return bool(np.allclose(new, old[0]))
    return bool(np.all((new > 0) & (new <= 1.5 * old.max())))
