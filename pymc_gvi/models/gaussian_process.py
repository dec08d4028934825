"""A sparse Gaussian process as a PyMC model."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.gp.cov import BaseCovariance, ExpQuad, Stationary
from pymc.pytensorf import rvs_in_graph
from pytensor.graph import ancestors
from pytensor.tensor import TensorVariable
from scipy.cluster.vq import kmeans2, vq

from pymc_gvi.errors import GVIError, check_count, check_number
from pymc_gvi.inputs import as_matrix
from pymc_gvi.models.supervised import Task, Training

__all__ = ["sparse_gp"]

#: The share by which the inducing points' variances are raised, so that they can be factored.
JITTER = 1e-8


def sparse_gp(
    X: ArrayLike,
    y: ArrayLike,
    *,
    inducing: int | ArrayLike = 100,
    kernel: type[Stationary] | BaseCovariance | Callable[[], BaseCovariance] = ExpQuad,
    sigma: float | None = None,
    task: Task = "regression",
    skip_codes: bool = True,
) -> pm.Model:
    r"""Build a Gaussian process on whitened inducing points.

    With Z the inducing points, :math:`LL^\top = k(Z, Z)` and :math:`a_i = L^{-1} k(Z, x_i)`,

    .. math::

        v \sim N(0, I), \qquad f_i \sim N(a_i^\top v, r_i), \qquad r_i = k(x_i, x_i) - a_i^\top a_i

    Each :math:`f_i` is integrated out, so the variance :math:`r_i` that the inducing points leave
    out counts both in training and in predictions (FITC; Snelson and Ghahramani, 2006).

    Parameters
    ----------
    X : array_like or DataFrame
        The raw inputs, with shape (rows, columns). A 1-D input is one column.
    y : array_like
        One value per row, or for a classification one label, which may be text.
    inducing : int or array_like
        The most points to place, by k-means; or the points themselves, in the units of X.
    kernel : class, kernel or function
        A stationary class from ``pm.gp.cov`` gets a learnt ``amplitude`` and a learnt
        ``lengthscale`` for each column, in sds of y and of X. A kernel object is used as it is, in
        the units of X and y. So is the kernel returned by a function of no arguments, which is
        called inside the model and so may create priors.
    sigma : float, optional
        The sd of a regression's noise, in the units of y. By default it is learnt.
    task : {"regression", "classification"}
        A regression is Normal around the mean of y plus f. A classification is Bernoulli for two
        classes and categorical for more, with logits :math:`a_i^\top v / \sqrt{1 + \pi r_i / 8}`,
        which is MacKay's approximation to the integral.
    skip_codes : bool, default True
        Give values that lie far beyond the rest of their column, such as 9999 for a missing one,
        no say in the scales and the default priors. False builds the model of version 0.3.

    Returns
    -------
    pymc.Model
        With the data ``X`` (``row``, ``column``), the variable ``v`` (``inducing``), those that are
        learnt of ``lengthscale``, ``amplitude`` and ``sigma``, and the observed ``y`` (``row``).
        In a classification, ``y`` holds each row's position in ``model.coords["label"]``, the
        sorted labels.
    """
    data = Training.of(X, y, task, skip_codes)
    if sigma is not None:
        check_number("sigma", sigma)
        if data.classes:
            raise GVIError("sigma is the noise of a regression. Leave it out of a classification.")
    points = _inducing_points(inducing, data)
    centre, scale = data.centre_and_scale()

    with data.new_model({"inducing": range(len(points))}) as model:
        rows = data.inputs()
        if isinstance(kernel, type):
            rows, points = data.standardise(rows), data.standardise(points)
            covariance = _learnt(kernel, data.columns.size)
            amplitude = pm.LogNormal("amplitude", -0.5, 1.0) * (1.0 if data.classes else scale)
        else:
            covariance, amplitude = _given(kernel, points), np.float64(1)
        basis, left_out = _project(covariance, points, rows)
        v = pm.Normal("v", 0.0, 1.0, dims=("inducing", *data.outputs))
        mean, variance = amplitude * (basis.T @ v), amplitude**2 * left_out
        if data.classes:
            shrinkage = pt.sqrt(1 + np.pi / 8 * variance)
            data.observe_labels(mean / (shrinkage[:, None] if data.outputs else shrinkage))
        else:
            noise = data.noise() if sigma is None else np.float64(sigma)
            data.observe_values(centre + mean, pt.sqrt(noise**2 + variance))
    return model


def _project(
    covariance: BaseCovariance, points: np.ndarray, rows: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Return each row's a, as a column, and its r."""
    root = pt.linalg.cholesky(_square(covariance, points))
    basis = pt.linalg.solve_triangular(root, covariance(points, rows), lower=True, b_ndim=2)
    return basis, pt.maximum(covariance(rows, diag=True) - pt.square(basis).sum(axis=0), 0.0)


def _square(covariance: BaseCovariance, points: np.ndarray) -> TensorVariable:
    return covariance(points) * pt.as_tensor(1 + JITTER * np.eye(len(points)))


def _inducing_points(inducing: Any, data: Training) -> np.ndarray:
    if np.ndim(inducing):
        points = as_matrix("inducing", inducing, data.columns)[0]
        if not len(points):
            raise GVIError("inducing has no rows. Pass at least one point, or a number of them.")
        return _distinct(points)
    check_count("inducing, unless it holds the points,", inducing)
    distinct = _distinct(data.typical)
    if len(distinct) <= inducing:
        return distinct
    rows = data.standardise(distinct)
    centres, _ = kmeans2(rows, inducing, iter=1, minit="++", rng=0)
    for _ in range(9):  # SciPy would warn of an empty cluster, whose last centre serves as well.
        means = pd.DataFrame(rows).groupby(vq(rows, centres)[0]).mean()
        centres[means.index] = means
    return data.typical.mean(axis=0) + data.typical.std(axis=0) * centres


def _distinct(rows: np.ndarray) -> np.ndarray:
    """Drop repeats, and shuffle: whitening in sorted order makes neighbouring weights correlate."""
    return np.random.default_rng(0).permutation(np.unique(rows, axis=0))


def _learnt(kind: type, columns: int) -> BaseCovariance:
    needed = {name for name, x in signature(kind).parameters.items() if x.default is x.empty}
    if not issubclass(kind, Stationary) or needed != {"input_dim"}:
        raise GVIError(
            f"kernel is the class {kind.__name__}, which a lengthscale alone does not define. Pass "
            "one such as pm.gp.cov.Matern52, or a function that makes the priors and the kernel."
        )
    # Distances between standardised rows grow with the root of the number of columns.
    lengthscale = pm.LogNormal("lengthscale", np.log(columns) / 2 - 0.5, 1.0, dims="column")
    return kind(columns, ls=lengthscale)


def _given(kernel: Any, points: np.ndarray) -> BaseCovariance:
    is_function = callable(kernel) and not isinstance(kernel, BaseCovariance)
    covariance = kernel() if is_function and not signature(kernel).parameters else kernel
    if not isinstance(covariance, BaseCovariance):
        raise GVIError(
            "kernel must be a class or a kernel from pm.gp.cov, or a function of no arguments that "
            f"returns a kernel, got {covariance!r}."
        )
    if (size := getattr(covariance, "input_dim", points.shape[1])) != points.shape[1]:
        raise GVIError(
            f"kernel has input_dim={size}, but X has {points.shape[1]} columns. Make them equal, "
            "and choose columns with active_dims."
        )
    own = pm.modelcontext(None).free_RVs
    square = _square(covariance, points)
    random = rvs_in_graph(square)
    if random - set(ancestors(own)):
        raise GVIError(
            "kernel holds random variables from outside this model. Pass a function of no "
            "arguments that makes the priors and returns the kernel."
        )
    if not random and not np.linalg.eigvalsh(square.eval(mode="FAST_COMPILE"))[0] > 0:
        raise GVIError(
            "kernel is not positive definite at the inducing points. Centre the columns of X if "
            "they are far from zero, move the points, or add a pm.gp.cov.WhiteNoise."
        )
    return covariance
