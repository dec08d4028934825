"""Rebuild an approximation from the ArviZ data of its fit."""

import numpy as np
import pymc as pm

from pymc_gvi.api.approximation import GVIApproximation
from pymc_gvi.api.storage.restoring import restore_fit
from pymc_gvi.compat import ArviZData
from pymc_gvi.families import Family
from pymc_gvi.inference.objective.partitioned import Partitioned
from pymc_gvi.inference.request import DivergenceChoice, LossChoice


def restore(
    idata: ArviZData,
    model: pm.Model | Partitioned | None = None,
    *,
    loss: LossChoice | None = None,
    divergence: DivergenceChoice | None = None,
    family: Family | None = None,
) -> GVIApproximation:
    """Rebuild an approximation from the ArviZ data of a fit, for more draws or more fitting.

    Parameters
    ----------
    idata
        What :func:`sample` returned, or what ``arviz.from_netcdf`` read back.
    model
        The model that was fitted, with the same data. By default, the model in context.
    loss, divergence, family
        Needed only if they hold code, as a ``CustomLoss`` does, which is not saved. Every
        function that takes a fit and its model takes these too.

    Returns
    -------
    Approximation
        Pass it as ``family=`` to go on fitting.
    """
    fit = restore_fit(idata, model, loss=loss, divergence=divergence, family=family)
    return GVIApproximation(fit, int(np.random.default_rng().integers(2**30)))
