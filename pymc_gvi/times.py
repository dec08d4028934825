"""Read labels as a time axis, whatever form the dates come in."""

from collections.abc import Iterable
from functools import partial

import pandas as pd

from pymc_gvi.errors import GVIError

#: The ways in which dates are written as text, and the names that make numbers a time.
IN_NUMBERS = ("%m/%d/", "%d/%m/", "%m-%d-", "%d-%m-", "%d.%m.")
IN_WORDS = ("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b-%d")
MONTHS = ("%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%m/%Y", "%m-%Y", "%YM%m")
FORMATS = (*(x + year for x in IN_NUMBERS for year in ("%Y", "%y")), *IN_WORDS, *MONTHS)
CLOCKS = ("", " %H:%M", " %H:%M:%S")
NAMES = ("t", "time", "step", "date", "hour", "day", "week", "month", "quarter", "year")


def as_dates(labels: Iterable) -> pd.DatetimeIndex | None:
    """Return the first of the :func:`readings`, or None if the labels are no dates."""
    return next(iter(readings(labels)), None)


def readings(labels: Iterable) -> list[pd.DatetimeIndex]:
    """Return the likeliest, which are two if nothing shows whether the day comes first."""
    found = all_readings(labels)
    return [x for x in found if len(found) == 1 or _untidiness(x) == min(map(_untidiness, found))]


def all_readings(labels: Iterable) -> list[pd.DatetimeIndex]:
    """Return dates, periods or their text as the times on a wall clock, in every way that fits."""
    index = pd.Index(list(labels), tupleize_cols=False)
    kind = index.inferred_type
    if kind == "period":
        return [pd.PeriodIndex(index).to_timestamp()]
    if kind.startswith("date"):
        is_one_zone = len({str(getattr(x, "tzinfo", None)) for x in index}) == 1
        return [pd.to_datetime(index, utc=not is_one_zone).tz_localize(None)]
    if kind.startswith("timedelta"):
        return [pd.Timestamp(0) + pd.to_timedelta(index)]
    if kind != "string" or not index.str.contains(r"\d").all():
        return []
    quarters = index.str.replace(r"^(Q[1-4])[ -]?(\d{4})$", r"\2\1", regex=True)
    if quarters.str.fullmatch(r"\d{4}[ -]?Q[1-4]").all():
        return [pd.PeriodIndex(quarters.str.replace(" ", ""), freq="Q").to_timestamp()]
    if index.str.fullmatch(r"\d{4}-W[0-5]\d").all():
        return [pd.to_datetime(index + "-1", format="%G-W%V-%u")]
    clock = CLOCKS[min(index[0].count(":"), 2)]
    clock = f"{clock.replace('%H', '%I')} %p" if index[0].endswith(("AM", "PM")) else clock
    formats = "ISO8601", *(x + clock for x in FORMATS)
    parse = partial(pd.to_datetime, errors="coerce", utc=True)
    parsed = (parse(index, format=x) for x in formats if not parse(index[:1], format=x).hasnans)
    return list({x.asi8.tobytes(): x.tz_localize(None) for x in parsed if not x.hasnans}.values())


def _untidiness(dates: pd.DatetimeIndex) -> tuple[bool, int]:
    """The right reading has even steps if any has, and otherwise goes back in time least often."""
    steps = dates.unique().sort_values()
    return len(steps) < 3 or pd.infer_freq(steps) is None, int((dates[1:] < dates[:-1]).sum())


def as_times(dim: str, labels: Iterable) -> pd.Index | None:
    """Return the labels of a dimension as dates or numbers, if they are times."""
    index = pd.Index(list(labels), tupleize_cols=False)
    if index.dtype.kind == "m":
        return index
    if (dates := as_dates(index)) is not None:
        return dates
    return index if index.dtype.kind in "iuf" and dim.lower().removesuffix("s") in NAMES else None


def plain_dates(text: str) -> str:
    """Drop the time of day where it is midnight."""
    return text.replace(" 00:00:00", "")


def ambiguity(what: str) -> GVIError:
    return GVIError(
        f"{what} can be read with the day or the month first, and the answer depends on it. Pass "
        "dates, as from pd.to_datetime(labels, dayfirst=True)."
    )
