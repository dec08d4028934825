"""Read labels as a time axis, whatever form the dates come in."""

from collections.abc import Iterable

import pandas as pd

#: The ways in which dates are written as text, and the names that make numbers a time.
FORMATS = ("ISO8601", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d %b %Y", "%b %Y", "%B %Y")
NAMES = ("t", "time", "step", "date", "hour", "day", "week", "month", "quarter", "year")


def as_dates(labels: Iterable) -> pd.DatetimeIndex | None:
    """Return dates, periods or their text as the times on a wall clock, or None for the rest."""
    index = pd.Index(list(labels), tupleize_cols=False)
    kind = index.inferred_type
    if kind == "period":
        return pd.PeriodIndex(index).to_timestamp()
    if kind.startswith("date"):
        is_one_zone = len({str(getattr(x, "tzinfo", None)) for x in index}) == 1
        return pd.to_datetime(index, utc=not is_one_zone).tz_localize(None)
    if kind != "string":
        return None
    if index.str.fullmatch(r"\d{4}-?Q[1-4]").all():
        return pd.PeriodIndex(index, freq="Q").to_timestamp()
    readings = (pd.to_datetime(index, format=x, errors="coerce", utc=True) for x in FORMATS)
    whole = [x.tz_localize(None) for x in readings if not x.hasnans]
    # Whether the day or the month comes first shows in which reading is in order.
    return min(whole, key=lambda x: (x[1:] < x[:-1]).sum(), default=None)


def as_times(dim: str, labels: Iterable) -> pd.Index | None:
    """Return the labels of a dimension as dates or numbers, if they are times."""
    if (dates := as_dates(labels)) is not None:
        return dates
    index = pd.Index(list(labels), tupleize_cols=False)
    return index if index.dtype.kind in "iufm" and dim.lower().removesuffix("s") in NAMES else None


def plain_dates(text: str) -> str:
    """Drop the time of day where it is midnight."""
    return text.replace(" 00:00:00", "")
