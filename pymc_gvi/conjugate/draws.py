"""Independent draws as ArviZ data, named as the model factories name them."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import xarray as xr

from pymc_gvi.compat import ArviZData, to_arviz
from pymc_gvi.errors import check_count
from pymc_gvi.inputs import Columns

#: The ``inference_library`` of these draws.
EXACT = "pymc_gvi.conjugate"

Seed: TypeAlias = int | np.random.Generator | None


def sample_to_arviz(
    draw: Callable[[np.random.Generator, int], dict[str, np.ndarray]],
    columns: Columns,
    draws: int,
    chains: int,
    random_seed: Seed,
) -> ArviZData:
    """Call ``draw(rng, size)`` once, and split what it returns into chains."""
    check_count("draws", draws)
    check_count("chains", chains)
    dims = ("chain", "draw", "feature")
    variables = {
        name: (dims[: values.ndim + 1], values.reshape(chains, draws, *values.shape[1:]))
        for name, values in draw(np.random.default_rng(random_seed), chains * draws).items()
    }
    coords = {"chain": range(chains), "draw": range(draws), "feature": list(columns.names)}
    return to_arviz({"posterior": xr.Dataset(variables, coords, {"inference_library": EXACT})})
