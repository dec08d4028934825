"""All that differs between PyMC 5 and 6, and between ArviZ 0.x and 1.x."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Op
from pytensor.tensor import subtensor

from pymc_gvi.errors import GVIError

ARVIZ_1 = not az.__version__.startswith("0.")
PYMC_6 = not pm.__version__.startswith("5.")

if PYMC_6:
    from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
    from pytensor.tensor.linalg.solvers.psd import CholeskySolve
    from pytensor.tensor.linalg.solvers.triangular import SolveTriangular

    GATHER_OPS: tuple[type[Op], ...] = (subtensor.AdvancedSubtensor,)
    SCATTER_OPS: tuple[type[Op], ...] = (subtensor.AdvancedIncSubtensor,)
else:
    from pytensor.tensor.slinalg import Cholesky, CholeskySolve, SolveTriangular

    GATHER_OPS = (subtensor.AdvancedSubtensor, subtensor.AdvancedSubtensor1)
    SCATTER_OPS = (subtensor.AdvancedIncSubtensor, subtensor.AdvancedIncSubtensor1)

if ARVIZ_1:
    from arviz_stats import utils

    # Early releases of 1.x have one class for every estimator, and take its kind as an argument.
    _ELPDData: Any = getattr(utils, "ELPDDataLOO", utils.ELPDData)
    _KIND = {"kind": "loo"} if _ELPDData is utils.ELPDData else {}
else:
    _ELPDData = az.ELPDData

__all__ = ["Cholesky", "CholeskySolve", "SolveTriangular"]

#: The compiler that PyMC itself would use.
DEFAULT_COMPILER = "numba" if PYMC_6 else "c"

#: The global flags that PyMC and PyTensor change for a moment as they build or compile a graph.
TRANSIENT_FLAGS = ("cxx", "optdb__max_use_ratio", "traceback__limit", "warn_float64") + (
    () if PYMC_6 else ("compute_test_value",)
)

#: An ``arviz.InferenceData`` under ArviZ 0.x, an ``xarray.DataTree`` under 1.x.
ArviZData: TypeAlias = Any


def to_arviz(groups: Mapping[str, xr.Dataset]) -> ArviZData:
    """Bundle datasets as the installed ArviZ expects them."""
    return xr.DataTree.from_dict(dict(groups)) if ARVIZ_1 else az.InferenceData(**groups)


def from_arviz(idata: ArviZData) -> dict[str, xr.Dataset]:
    """Return the groups of either kind of ArviZ data, by name."""
    if isinstance(idata, xr.DataTree):
        return {name: node.to_dataset() for name, node in idata.children.items()}
    if ARVIZ_1 or not isinstance(idata, az.InferenceData):
        raise GVIError(
            f"Expected ArviZ data, got {type(idata).__name__}. Pass what gvi.sample, pm.sample, "
            "approx.sample() or arviz.from_netcdf returned."
        )
    return {name: idata[name] for name in idata.groups()}


def index_of(op: Op, indices: Sequence[Any]) -> tuple[Any, ...]:
    """Return what stands between the brackets of an indexing Op, given its index inputs."""
    if PYMC_6:
        return tuple(subtensor.unflatten_index_variables(indices, op.idx_list))
    if isinstance(op, subtensor.Subtensor | subtensor.IncSubtensor):
        return tuple(subtensor.indices_from_subtensor(indices, op.idx_list))
    return tuple(indices)


def smooth_weights(log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Pareto-smoothed, normalised log weights along the last axis, and the Pareto k."""
    with np.errstate(all="ignore"):
        if ARVIZ_1:
            from arviz_stats.base import array_stats

            return array_stats.psislw(-log_ratios, axis=-1)
        return az.psislw(log_ratios)


class Scores(_ELPDData):
    """ArviZ's ``ELPDData``, with a robust score, and the same names under every ArviZ."""

    def __str__(self) -> str:
        robust = f"Robust score: {self.robust_elpd:.2f} (SE {self.robust_se:.2f})"
        return f"{super().__str__().rstrip()}\n\n{robust}\nMethod: {self.method}"


def to_scores(fields: Mapping[str, Any], extras: Mapping[str, Any]) -> Scores:
    """Build a result that ``az.compare`` accepts, from the fields of ArviZ 1.x and some more."""
    if ARVIZ_1:
        scores = Scores(**fields, **_KIND)
        for name, value in extras.items():
            setattr(scores, name, value)
        return scores
    # ArviZ 0.x prints the first three by position.
    first = {"elpd_loo": fields["elpd"], "se": fields["se"], "p_loo": fields["p"]}
    entries = {**first, "loo_i": fields["elpd_i"], **fields, **extras}
    return Scores(data=list(entries.values()), index=list(entries), dtype=object)
