"""Read draws out of any ArviZ data, whatever its chains and draws."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.labels import entry_labels

Names: TypeAlias = str | Sequence[str] | None
Fits: TypeAlias = Mapping[Any, ArviZData]

SAMPLE_DIMS = ("chain", "draw")


def posterior_of(idata: ArviZData) -> xr.Dataset:
    posterior = from_arviz(idata).get("posterior")
    if posterior is None or not set(SAMPLE_DIMS) <= set(posterior.dims):
        raise GVIError(
            "This ArviZ data has no 'posterior' group with the dimensions 'chain' and 'draw'. "
            "Pass a fit, and select from it with lists, as in sel(chain=[0])."
        )
    return posterior


def select(names: Names, available: Iterable[Any], argument: str = "var_names") -> list[str]:
    """Return the names that were asked for, or by default all that say something new.

    A transformed variable does not, nor a response that is its data and its imputed values joined.
    """
    known = list(dict.fromkeys(available))
    if names is None:
        return [
            name for name in known if not name.endswith("__") and f"{name}_unobserved" not in known
        ]
    wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not wanted or not set(wanted) <= set(known):
        unknown = quoted(name for name in wanted if name not in known) or "nothing"
        raise GVIError(f"{argument} has {unknown}. Choose from {quoted(known)}.")
    return wanted


def select_one(name: str | None, available: Iterable[Any], argument: str = "var_name") -> str:
    """Return the name that was asked for, which may be left out if there is only one."""
    first, *others = select(name, available, argument)
    if others:
        raise GVIError(f"Pass {argument}, to choose one of {quoted([first, *others])}.")
    return first


def stacked(draws: xr.DataArray) -> np.ndarray:
    """Return a variable with its chains joined on the first axis."""
    values = draws.transpose(*SAMPLE_DIMS, ...).to_numpy()
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def template(draws: xr.DataArray) -> xr.DataArray:
    """Return one draw of a variable, for its dimensions and coords."""
    return draws.isel(chain=0, draw=0, drop=True)


def draw_tables(fits: Fits, var_names: Names) -> dict[Any, pd.DataFrame]:
    """Return each fit's draws, with a column for each entry of the variables that it has."""
    if not isinstance(fits, Mapping) or isinstance(fits, xr.DataTree) or hasattr(fits, "groups"):
        raise GVIError("fits must be a dict of ArviZ data by name, such as {'GVI': idata}.")
    if not fits:
        raise GVIError("fits is empty. Pass a dict of ArviZ data by name.")
    posteriors = {key: posterior_of(idata) for key, idata in fits.items()}
    names = select(var_names, (name for x in posteriors.values() for name in x.data_vars))
    tables = {}
    for key, posterior in posteriors.items():
        variables = [posterior[name] for name in names if name in posterior.data_vars]
        if not variables:
            raise GVIError(f"The fit {key!r} has none of {quoted(names)}. Leave it out.")
        columns = distinct([label for x in variables for label in entry_labels(x)])
        parts = [x.reshape(len(x), -1) for x in map(stacked, variables)]
        tables[key] = pd.DataFrame(np.hstack(parts, dtype=float), columns=columns)
    return tables


def distinct(labels: list[str]) -> pd.Index:
    """Number the labels that repeat, as a date does over the rows of a panel."""
    if (index := pd.Index(labels)).is_unique:
        return index
    repeats = index.to_series().groupby(level=0).cumcount()
    return pd.Index([f"{x}.{n}" if n else x for x, n in repeats.items()])


def few_entries(posterior: xr.Dataset, most: int = 500) -> xr.Dataset:
    """Keep about so many evenly spaced entries of each variable, as floats."""
    steps = {x: n // most + 1 for x, n in posterior.sizes.items() if x not in SAMPLE_DIMS}
    return posterior.thin(steps).astype(float) if steps else posterior.astype(float)


def varying_sd(draws: np.ndarray) -> np.ndarray:
    """Return the sd of each column, or NaN for a constant one, such as a correlation's diagonal."""
    sd = draws.std(axis=0)
    return np.where(sd > 1e-12 * np.abs(draws.mean(axis=0)), sd, np.nan)
