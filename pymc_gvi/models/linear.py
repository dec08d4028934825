"""Bayesian linear regression as PyMC models. :mod:`pymc_gvi.conjugate` has the exact answers."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph import Apply, Op
from pytensor.tensor import TensorVariable

from pymc_gvi.conjugate.hyperpriors import as_shape_and_scale, default_priors, likely_penalty
from pymc_gvi.conjugate.spectrum import Spectrum
from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.features import FeatureMap, fit_features
from pymc_gvi.graph.table import mean_of_rows, model_with_table
from pymc_gvi.inputs import Columns, as_data, as_mean, as_root, row_index
from pymc_gvi.models.scaling import Scaling, warn_if_crushed
from pymc_gvi.spreads import ordinary_rows

__all__ = ["hierarchical_regression", "linear_regression", "nig_regression"]


def linear_regression(
    X: ArrayLike,
    y: ArrayLike,
    *,
    sigma: float,
    mean: ArrayLike,
    cov: ArrayLike,
    features: Any = None,
    standardize: bool = False,
    skip_codes: bool = True,
) -> pm.Model:
    r"""Build a regression with a Gaussian prior and known noise.

    .. math:: \theta \sim N(m, S), \qquad y_i \sim N(\phi(x_i)^\top \theta, \sigma^2)

    Parameters
    ----------
    X : array_like or DataFrame
        The raw inputs, with shape (rows, columns). A 1-D input is one column.
    y : array_like
        One value per row.
    sigma : float
        The standard deviation of the noise.
    mean : float or array_like
        m, for all features or for each.
    cov : float or array_like
        S, as one variance for all features, a variance for each, or a matrix.
    features : optional
        The map :math:`\phi`: one from :mod:`pymc_gvi.features`; a scikit-learn transformer, of
        which a copy is fitted to X; or a function from an array of shape (rows, columns) to one
        of shape (rows, features). By default X is used as given, with no intercept.
    standardize : bool, default False
        Put the prior on ``standard_theta``, the coefficients of features with an sd of 1, and
        report ``theta`` in raw units. If a feature is constant, the others and y are centred.
    skip_codes : bool, default True
        Give values that lie far beyond the rest of their column, such as 9999 for a missing one,
        no say in the scales and the default priors. False builds the model of version 0.3.

    Returns
    -------
    pymc.Model
        With the variables ``theta`` (dimension ``feature``) and ``y`` (``row``), and the data
        ``X`` (``row``, ``column``). Raw rows set as ``X`` go through the same feature map. The mean
        ``mu`` is there for :func:`~pymc_gvi.predict`, and GVI stores it only if it is named.

    Warns
    -----
    UserWarning
        If one prior scale for all crushes an intercept, or a feature in other units.

    See Also
    --------
    pymc_gvi.conjugate.GaussianLinear : The exact posterior.
    """
    check_number("sigma", sigma)
    rows, targets, phi = _prepare(X, y, features, skip_codes)
    scaling = Scaling.of(phi(rows), targets, skip_codes) if standardize else None
    with _new_model(rows, X, phi, features, scaling) as model:
        theta = _coefficients(phi, mean, cov, "cov", 1.0, scaling)
        _observe(model["X"], phi, theta, np.float64(sigma), targets)
    if not standardize and np.ndim(cov) == 0 and not np.any(mean):
        warn_if_crushed(phi(rows), targets, sigma**2 / float(np.asarray(cov)), phi.names)
    return model


def nig_regression(
    X: ArrayLike,
    y: ArrayLike,
    *,
    mean: ArrayLike,
    unscaled_cov: ArrayLike,
    a: float,
    b: float,
    features: Any = None,
    standardize: bool = False,
    skip_codes: bool = True,
) -> pm.Model:
    r"""Build a regression with unknown noise and the Normal-inverse-gamma prior.

    .. math::

        \sigma^2 \sim \text{InvGamma}(a, b), \qquad \theta \sim N(m, \sigma^2 V), \qquad
        y_i \sim N(\phi(x_i)^\top \theta, \sigma^2)

    Parameters
    ----------
    X, y, features, standardize, skip_codes
        As for :func:`linear_regression`.
    mean : float or array_like
        m, for all features or for each.
    unscaled_cov : float or array_like
        V, as one variance for all features, a variance for each, or a matrix.
    a, b : float
        The shape and the scale of the noise variance's prior.

    Returns
    -------
    pymc.Model
        As from :func:`linear_regression`, with the further variable ``sigma2``.

    See Also
    --------
    pymc_gvi.conjugate.NormalInverseGamma : The exact posterior.
    """
    check_number("a", a)
    check_number("b", b)
    rows, targets, phi = _prepare(X, y, features, skip_codes)
    scaling = Scaling.of(phi(rows), targets, skip_codes) if standardize else None
    with _new_model(rows, X, phi, features, scaling) as model:
        sigma = pt.sqrt(_variance("sigma2", (a, b)))
        theta = _coefficients(phi, mean, unscaled_cov, "unscaled_cov", sigma, scaling)
        _observe(model["X"], phi, theta, sigma, targets)
    if not standardize and np.ndim(unscaled_cov) == 0 and not np.any(mean):
        warn_if_crushed(phi(rows), targets, 1 / float(np.asarray(unscaled_cov)), phi.names)
    return model


def hierarchical_regression(
    X: ArrayLike,
    y: ArrayLike,
    *,
    sigma2_prior: Any = None,
    rho2_prior: Any = None,
    features: Any = None,
    standardize: bool = False,
    skip_codes: bool = True,
) -> pm.Model:
    r"""Build a regression that learns both the noise and the size of its coefficients.

    .. math:: \theta \sim N(0, \rho^2 I), \qquad y_i \sim N(\phi(x_i)^\top \theta, \sigma^2)

    All coefficients share ``rho2``, so give the features comparable scales, or ``standardize``.

    Parameters
    ----------
    X, y, features, standardize, skip_codes
        As for :func:`linear_regression`.
    sigma2_prior, rho2_prior : (float, float) or PyMC distribution, optional
        The shape and scale of an inverse-gamma, or an unnamed distribution of positive values
        such as ``pm.HalfNormal.dist(2)``. The defaults are inverse-gammas scaled to the data,
        the same as those of :func:`~pymc_gvi.conjugate.full_bayes` if there are no codes.

    Returns
    -------
    pymc.Model
        As from :func:`linear_regression`, with the further variables ``sigma2`` and ``rho2``.

    See Also
    --------
    pymc_gvi.conjugate.full_bayes : The posterior by quadrature.
    """
    return hierarchical_model(
        X, y, sigma2_prior, rho2_prior, features, standardize, slice(None), skip_codes
    )


def hierarchical_model(
    X: Any,
    y: Any,
    sigma2_prior: Any,
    rho2_prior: Any,
    features: Any,
    standardize: bool,
    typical: Any,
    skip_codes: bool = True,
) -> pm.Model:
    """The scales and the default priors come from the ``typical`` rows."""
    rows, targets, phi = _prepare(X, y, features, skip_codes)
    typical = np.arange(len(rows))[typical]
    typical = ordinary_rows(rows, targets, typical) if skip_codes else typical
    design, response = phi(rows)[typical], targets[typical]
    scaling = Scaling.of(design, response, skip_codes) if standardize else None
    if scaling:
        design, response = scaling.standardised(design, response)
    if sigma2_prior is None or rho2_prior is None:
        spectrum = Spectrum.of(design, response)
        defaults = default_priors(spectrum, design, response)
        if rho2_prior is None and not standardize:
            penalty = likely_penalty(spectrum, defaults)
            warn_if_crushed(design, targets[typical], penalty, phi.names, 4)
        sigma2_prior = defaults["sigma2"] if sigma2_prior is None else sigma2_prior
        rho2_prior = defaults["rho2"] if rho2_prior is None else rho2_prior
    with _new_model(rows, X, phi, features, scaling) as model:
        sigma2, rho2 = _variance("sigma2", sigma2_prior), _variance("rho2", rho2_prior)
        theta = _coefficients(phi, 0.0, 1.0, "cov", pt.sqrt(rho2), scaling)
        _observe(model["X"], phi, theta, pt.sqrt(sigma2), targets)
    return model


class _ApplyFeatures(Op):
    """A feature map that only takes arrays. Its input is data, so it needs no gradient."""

    def __init__(self, phi: FeatureMap) -> None:
        self.phi = phi
        self._last: tuple[np.ndarray, np.ndarray] | None = None

    def make_node(self, X: TensorVariable) -> Apply:
        return Apply(self, [X], [pt.tensor(dtype=X.dtype, shape=(None, len(self.phi.names)))])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        # A sampler asks for the same rows at every step, and the map may be slow.
        (X,), last = inputs, self._last
        if last is None or not np.array_equal(last[0], X):
            self._last = last = X.copy(), self.phi(X)
        outputs[0][0] = last[1].astype(X.dtype, order="C")


def _prepare(
    X: ArrayLike, y: ArrayLike, features: Any, skip_codes: bool
) -> tuple[np.ndarray, np.ndarray, FeatureMap]:
    rows, targets, columns = as_data(X, y)
    return rows.copy(), targets.copy(), fit_features(features, rows, columns, skip_codes)


def _new_model(
    rows: np.ndarray, X: ArrayLike, phi: FeatureMap, features: Any, scaling: Scaling | None
) -> pm.Model:
    coords: dict[str, Any] = {"feature": phi.names}
    if phi.columns.labels is not None:
        coords["column"] = phi.columns.labels
    learns = hasattr(features, "fit") or bool(scaling)
    return model_with_table(rows, row_index(X), coords, learns=learns)


def _coefficients(
    phi: FeatureMap,
    mean: ArrayLike,
    cov: ArrayLike,
    cov_name: str,
    scale: Any,
    scaling: Scaling | None,
) -> TensorVariable:
    like, name = Columns(len(phi.names), phi.names), "standard_theta" if scaling else "theta"
    mu, root = as_mean(mean, like), as_root(cov_name, cov, like)
    if root.ndim == 2:
        theta = pm.MvNormal(name, mu, chol=scale * pt.as_tensor(root), dims="feature")
    else:
        theta = pm.Normal(name, mu, scale * pt.as_tensor(root), dims="feature")
    return pm.Deterministic("theta", scaling.raw(theta), dims="feature") if scaling else theta


def _variance(name: str, prior: Any) -> TensorVariable:
    argument, example = f"{name}_prior", "such as pm.HalfNormal.dist(1)"
    if not isinstance(prior, TensorVariable):
        a, b = as_shape_and_scale(argument, prior, f"a PyMC distribution {example}")
        return pm.InverseGamma(name, np.float64(a), np.float64(b))
    is_random = prior.owner is not None and hasattr(prior.owner.op, "ndim_supp")
    if not is_random or prior.ndim or prior.name is not None:
        raise GVIError(f"{argument} must be an unnamed scalar distribution, {example}.")

    # Registering a copy lets one distribution serve for both variances, and in other models.
    model = pm.modelcontext(None)
    variable = model.register_rv(change_dist_size(prior, ()), name)
    transform = model.rvs_to_transforms[variable]
    ends = pt.as_tensor(np.array([-700.0, 700.0]))
    support = transform.backward(ends, *variable.owner.inputs) if transform else None
    if support is None or support.eval(mode="FAST_COMPILE").min() < 0:
        raise GVIError(
            f"{argument} is discrete or allows negative values, but {name} is a variance. Use a "
            f"continuous distribution of positive values, {example}."
        )
    return variable


def _observe(
    X: TensorVariable, phi: FeatureMap, theta: TensorVariable, sigma: Any, y: np.ndarray
) -> None:
    # Without this check, a single new column would broadcast against a map's centres and scales.
    rows = pt.specify_shape(X, (None, phi.columns.size))
    design = phi.formula(pt, rows) if phi.symbolic else _ApplyFeatures(phi)(rows)
    pm.Normal("y", mean_of_rows(design @ theta), sigma, observed=y, shape=X.shape[0], dims="row")
