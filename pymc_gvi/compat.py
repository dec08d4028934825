"""All that differs between PyMC 5 and 6, and between ArviZ 0.x and 1.x."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import arviz as az
import xarray as xr

ARVIZ_1 = not az.__version__.startswith("0.")

#: An ``arviz.InferenceData`` under ArviZ 0.x, an ``xarray.DataTree`` under 1.x.
ArviZData: TypeAlias = Any


def to_arviz(groups: Mapping[str, xr.Dataset]) -> ArviZData:
    """Bundle datasets as the installed ArviZ expects them."""
    return xr.DataTree.from_dict(dict(groups)) if ARVIZ_1 else az.InferenceData(**groups)


def from_arviz(idata: ArviZData) -> dict[str, xr.Dataset]:
    """Return the groups of either kind of ArviZ data, by name."""
    if isinstance(idata, xr.DataTree):
        return {name: node.to_dataset() for name, node in idata.children.items()}
    return {name: idata[name] for name in idata.groups()}
