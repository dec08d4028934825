"""All that differs between PyMC 5 and 6 or ArviZ 0.x and 1.x, and PyMC's private names."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeAlias

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import scipy.special
import xarray as xr
from pymc.distributions.mixture import _HurdleRV as HurdleRV
from pymc.distributions.transforms import _default_transform as default_transform
from pymc.util import RandomState
from pytensor.compile import builders
from pytensor.graph import Op
from pytensor.tensor import special, subtensor
from pytensor.tensor.basic import Join

from pymc_gvi.errors import GVIError

ARVIZ_1 = not az.__version__.startswith("0.")
PYMC_6 = not pm.__version__.startswith("5.")

if PYMC_6:
    from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
    from pytensor.tensor.linalg.inverse import MatrixInverse
    from pytensor.tensor.linalg.solvers.general import Solve
    from pytensor.tensor.linalg.solvers.psd import CholeskySolve
    from pytensor.tensor.linalg.solvers.triangular import SolveTriangular

    GATHER_OPS: tuple[type[Op], ...] = (subtensor.AdvancedSubtensor,)
    SCATTER_OPS: tuple[type[Op], ...] = (subtensor.AdvancedIncSubtensor,)
    #: Ops with an inner graph that work element by element, and that reduce an axis.
    ELEMENTWISE_GRAPHS: tuple[type[Op], ...] = (special.LogAddExp, special.XLogY, special.XLog1PY)
    REDUCING_GRAPHS: tuple[type[Op], ...] = (special.LogSumExp,)
    #: The Ops that make a new inner graph for inputs of another shape.
    SELF_BUILDING_GRAPHS: tuple[type[Op], ...] = (builders.SymbolicOp,)
    #: NumPy functions for the Ops that have no inner graph in PyTensor 2.
    SCALAR_FUNCTIONS: dict[type, Callable] = {}
    AXIS_FUNCTIONS: dict[type, Callable] = {}
else:
    from pytensor.tensor import xlogx
    from pytensor.tensor.nlinalg import MatrixInverse
    from pytensor.tensor.slinalg import Cholesky, CholeskySolve, Solve, SolveTriangular

    GATHER_OPS = (subtensor.AdvancedSubtensor, subtensor.AdvancedSubtensor1)
    SCATTER_OPS = (subtensor.AdvancedIncSubtensor, subtensor.AdvancedIncSubtensor1)
    ELEMENTWISE_GRAPHS = REDUCING_GRAPHS = SELF_BUILDING_GRAPHS = ()
    SCALAR_FUNCTIONS = {
        xlogx.XlogX: lambda x: scipy.special.xlogy(x, x),
        xlogx.XlogY0: scipy.special.xlogy,
    }
    AXIS_FUNCTIONS = {
        special.Softmax: scipy.special.softmax,
        special.LogSoftmax: scipy.special.log_softmax,
        special.SoftmaxGrad: lambda dy, sm, axis: sm * (dy - (dy * sm).sum(axis, keepdims=True)),
    }

if ARVIZ_1:
    from arviz_stats import utils

    # Early releases of 1.x have one class for every estimator, and take its kind as an argument.
    _ELPDData: Any = getattr(utils, "ELPDDataLOO", utils.ELPDData)
    _KIND = {"kind": "loo"} if _ELPDData is utils.ELPDData else {}
else:
    _ELPDData = az.ELPDData

__all__ = ["Cholesky", "CholeskySolve", "HurdleRV", "SolveTriangular", "default_transform"]

SOLVES = (Solve, SolveTriangular, CholeskySolve, MatrixInverse)

#: The rewrite that turns ``fill`` into ``alloc``.
FILL_TO_ALLOC = "local_second_to_alloc" if PYMC_6 else "local_fill_to_alloc"

#: The compiler that PyMC itself would use.
DEFAULT_COMPILER = "numba" if PYMC_6 else "c"

#: The global flags that PyMC and PyTensor change for a moment as they build or compile a graph.
TRANSIENT_FLAGS = ("cxx", "optdb__max_use_ratio", "traceback__limit", "warn_float64") + (
    () if PYMC_6 else ("compute_test_value",)
)

#: An ``arviz.InferenceData`` under ArviZ 0.x, an ``xarray.DataTree`` under 1.x.
ArviZData: TypeAlias = Any
OWN_GROUPS = ("variational", "observation_weights", "loss")


def to_arviz(groups: Mapping[str, xr.Dataset]) -> ArviZData:
    """Bundle datasets as the installed ArviZ expects them, with labels that netCDF can hold."""
    groups = {name: x.assign_coords(_as_text(x)) for name, x in groups.items()}
    return xr.DataTree.from_dict(groups) if ARVIZ_1 else az.InferenceData(**groups)


def _as_text(group: xr.Dataset) -> dict[Any, pd.Index]:
    """Return as text the labels that netCDF cannot hold, such as periods and zoned dates."""
    return {
        dim: pd.Index([_Label(x) for x in index], dtype=object)
        for dim, index in group.indexes.items()
        if np.asarray(index).dtype == object and index.inferred_type not in ("string", "empty")
    }


class _Label(str):
    """Text that equals the label it was made from.

    PyMC compares the labels of draws with the model's, and draws from the prior if they differ.
    """

    def __init__(self, label: Any) -> None:
        self._label = label

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) if isinstance(other, str) else self._label == other

    __hash__ = str.__hash__


def from_arviz(idata: ArviZData) -> dict[str, xr.Dataset]:
    """Return the groups of either kind of ArviZ data, by name."""
    if isinstance(idata, xr.DataTree):
        groups = {name: node.to_dataset() for name, node in idata.children.items()}
    elif ARVIZ_1 or not isinstance(idata, az.InferenceData):
        raise GVIError(
            f"Expected ArviZ data, got {type(idata).__name__}. Pass what gvi.sample, pm.sample, "
            "approx.sample() or arviz.from_netcdf returned."
        )
    else:
        groups = {name: idata[name] for name in idata.groups()}
    # A builder that is fitted again by NUTS keeps the groups that only our fit had.
    attrs = groups["posterior"].attrs if "posterior" in groups else {}
    is_foreign = attrs.get("inference_library") != "pymc_gvi" and "created_at" in attrs
    return {name: x for name, x in groups.items() if not (is_foreign and name in OWN_GROUPS)}


def index_of(op: Op, indices: Sequence[Any]) -> tuple[Any, ...]:
    """Return what stands between the brackets of an indexing Op, given its index inputs."""
    if PYMC_6:
        return tuple(subtensor.unflatten_index_variables(indices, op.idx_list))
    if isinstance(op, subtensor.Subtensor | subtensor.IncSubtensor):
        return tuple(subtensor.indices_from_subtensor(indices, op.idx_list))
    return tuple(indices)


def axis_of(op: Op, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Return the axis of an Op, and its other inputs. PyTensor 2 passes some axes as inputs."""
    if hasattr(op, "axis"):
        return op.axis, list(inputs)
    place = 0 if isinstance(op, Join) else 1
    return inputs[place], [*inputs[:place], *inputs[place + 1 :]]


class OpWithPullback(Op):
    """An Op that defines ``pullback``, which PyTensor 2 calls ``L_op``."""

    def L_op(self, inputs: list, outputs: list, slopes: list) -> list:
        return self.pullback(inputs, outputs, slopes)


def smooth_weights(log_ratios: np.ndarray, r_eff: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Return Pareto-smoothed, normalised log weights along the last axis, and the Pareto k."""
    # ArviZ fails on a tail of equal weights, which discrete draws and underflow both give.
    log_ratios = (log_ratios - log_ratios.max(axis=-1, keepdims=True)).clip(-200)
    log_ratios = log_ratios + np.linspace(0, 1e-9, log_ratios.shape[-1])
    with np.errstate(all="ignore"):
        if ARVIZ_1:
            from arviz_stats.base import array_stats

            return array_stats.psislw(-log_ratios, r_eff, axis=-1)
        return az.psislw(log_ratios, r_eff)


class Scores(_ELPDData):
    """ArviZ's ``ELPDData``, with a robust score, and the same names under every ArviZ."""

    def __str__(self) -> str:
        proper = f"{self.proper_elpd:.2f} (SE {self.proper_se:.2f})"
        robust = f"Proper score, to compare fits by (proper_elpd): {proper}\n"
        robust += f"Robust score: {self.robust_elpd:.2f} (SE {self.robust_se:.2f})"
        return f"{super().__str__().rstrip()}\n\n{robust}\nMethod: {self.method}"


def to_scores(fields: Mapping[str, Any], extras: Mapping[str, Any], kind: str) -> Scores:
    """Build a result that ``az.compare`` accepts, from the fields of ArviZ 1.x and some more."""
    if ARVIZ_1:
        scores = Scores(**fields, **_KIND)
        setattr(scores, "kind" if _KIND else "_kind", kind)
        for name, value in extras.items():
            setattr(scores, name, value)
        return scores
    # ArviZ 0.x prints the first three by position.
    first = {"elpd_loo": fields["elpd"], "se": fields["se"], "p_loo": fields["p"]}
    entries = {**first, "loo_i": fields["elpd_i"], **fields, **extras, "kind": kind}
    return Scores(data=list(entries.values()), index=list(entries), dtype=object)


def as_bambi_reports(model: Any, posterior: xr.Dataset) -> xr.Dataset:
    """Return a posterior as a Bambi model's own fit would, by that fit's private last step."""
    idata = to_arviz({"posterior": posterior.copy()})
    return from_arviz(model.backend._clean_results(idata, True, False))["posterior"]


def as_generator(seed: RandomState) -> np.random.Generator:
    """Take every kind of seed that PyMC's samplers take."""
    if isinstance(seed, np.random.RandomState):
        seed = seed.randint(2**30)
    return np.random.default_rng(seed)


def bambi_components(model: Any) -> str:
    """Name the attribute that holds the parts of a Bambi model. It became private in 0.18."""
    return "_components" if "_components" in vars(model) else "components"


def bambi_response(model: Any) -> Any:
    return model.response_term if hasattr(model, "response_term") else model.response_component.term


def bambi_rows(model: Any) -> pd.DataFrame:
    """Return the rows that a Bambi model kept, with the columns that its formula names."""
    parts = getattr(model, bambi_components(model)).values()
    responses = (x.design.response for x in parts if getattr(x, "design", None))
    kept = next(x.data for x in responses if x is not None)
    return kept[[x for x in model.data.columns if x in kept.columns]]


def bambi_responses(model: Any, frame: pd.DataFrame) -> np.ndarray:
    return np.asarray(import_module("bambi.utils").response_evaluate_new_data(model, frame))


def bambi_likelihood(
    model: Any, idata: ArviZData, frame: pd.DataFrame, values: np.ndarray
) -> tuple[Any, np.ndarray]:
    """Return the distribution of each new row at each draw, and the rows' responses."""
    # A binomial response comes with its trials.
    has_trials = model.family.likelihood.name.endswith("Binomial") and np.ndim(values) == 2
    given = {"n": values[None, None, :, 1]} if has_trials else {}
    posterior = model.predict(idata, data=frame, inplace=False, sample_new_groups=True).posterior
    arguments = model.family._make_dist_kwargs_and_coords(model, posterior, **given)[0]
    family = import_module("bambi.families.family").get_response_dist(model.family)
    return family.dist(**arguments), values[:, 0] if has_trials else values
