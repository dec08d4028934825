"""Rebuild an approximation from the ArviZ data of its fit."""

import numpy as np
import pymc as pm
import xarray as xr

from pymc_gvi.api.approximation import GVIApproximation
from pymc_gvi.api.storage.restoring import restore_fit
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.inference.objective.choices import DivergenceChoice, LossChoice
from pymc_gvi.inference.objective.partitioned import Partitioned


def restore(
    idata: ArviZData,
    model: pm.Model | Partitioned | None = None,
    *,
    loss: LossChoice | None = None,
    divergence: DivergenceChoice | None = None,
) -> GVIApproximation:
    """Rebuild an approximation from the ArviZ data of a fit, for more draws or more fitting.

    Parameters
    ----------
    idata
        What :func:`sample` returned, or what ``arviz.from_netcdf`` read back.
    model
        The model that was fitted, with the same data. By default, the model in context.
    loss, divergence
        Needed only if they hold code, as a ``CustomLoss`` does, which is not saved.

    Returns
    -------
    Approximation
        Pass it as ``family=`` to go on fitting.
    """
    fit = restore_fit(idata, model, loss, divergence)
    approx = GVIApproximation(fit, int(np.random.default_rng().integers(2**30)))
    approx._has_warned = not from_arviz(idata).get("posterior", xr.Dataset()).attrs.get("corrected")
    return approx
