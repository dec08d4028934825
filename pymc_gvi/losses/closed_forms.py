r"""Closed forms of :math:`\log \int p(z)^c\,dz`, one rule for each family.

Parameters arrive in the Op's order, which is not always the constructor's.
"""

from collections.abc import Callable
from functools import singledispatch

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.dist_math import betaln, check_parameters
from pytensor.gradient import disconnected_grad
from pytensor.graph import Op, Variable
from scipy import special

from pymc_gvi.graph.distributions import parameters
from pymc_gvi.numerics.execute.inspection import is_elementwise

Rule = Callable[[Op, Variable, Variable], Variable | None]
LOG_2PI = np.log(2 * np.pi)


@singledispatch
def closed_form(op: Op, rv: Variable, power: Variable) -> Variable | None:
    return None


def register_power_integral(distribution: type) -> Callable[[Rule], Rule]:
    r"""Register a rule for :math:`\log \int p(z)^c\,dz`, which the beta and gamma losses need.

    Without one the integral is found numerically, which is slower.

    Parameters
    ----------
    distribution
        A PyMC distribution such as ``pm.Rice``, or the class of a random variable's Op. For a
        ``CustomDist`` named ``y``, that is ``type(y.owner.op)``.

    Returns
    -------
    callable
        A decorator for ``rule(op, rv, power)``. The rule reads the parameters from
        ``op.dist_params(rv.owner)``, and returns a graph that broadcasts against the logp.
    """
    op_type = distribution if issubclass(distribution, Op) else distribution.rv_type  # type: ignore[attr-defined]
    return closed_form.register(op_type)


def _rule(distribution: type) -> Callable[[Callable[..., Variable]], Rule]:
    """Register a function of the power and the parameters."""
    return lambda formula: register_power_integral(distribution)(
        lambda op, rv, power: formula(power, *parameters(rv))
    )


@singledispatch
def closed_form_of_logs(op: Op, rv: Variable, power: Variable) -> Variable | None:
    """Return the same for the density of the log of positive data, or of the logit of a share."""
    return None


def _rule_for_logs(*distributions: type) -> Callable[[Callable[..., Variable]], None]:
    def register(formula: Callable[..., Variable]) -> None:
        for distribution in distributions:
            closed_form_of_logs.register(
                distribution.rv_type,  # type: ignore[attr-defined]
                lambda op, rv, power: formula(power, *parameters(rv)),
            )

    return register


def _positive(exponent: Variable) -> Variable:
    """Rule out the parameters for which the integral diverges."""
    return check_parameters(exponent, exponent > 0, msg="the integral of the power is finite")


@_rule(pm.Normal)
def _normal(c: Variable, mu: Variable, sigma: Variable) -> Variable:
    return (1 - c) * (pt.log(sigma) + LOG_2PI / 2) - pt.log(c) / 2


@_rule(pm.HalfNormal)
def _half_normal(c: Variable, zero: Variable, sigma: Variable) -> Variable:
    return (1 - c) * (pt.log(sigma / 2) + LOG_2PI / 2) - pt.log(c) / 2


@_rule(pm.LogNormal)
def _log_normal(c: Variable, mu: Variable, sigma: Variable) -> Variable:
    shift = (1 - c) * (mu + (1 - c) * sigma**2 / (2 * c))
    return shift + (1 - c) * (pt.log(sigma) + LOG_2PI / 2) - pt.log(c) / 2


def _student(c: Variable, nu: Variable | float, dimension: Variable | int) -> Variable:
    exponent = (nu + dimension) / 2
    log_height = pt.gammaln(exponent) - pt.gammaln(nu / 2)
    return (
        c * log_height
        + (1 - c) * dimension / 2 * pt.log(nu * np.pi)
        + pt.gammaln(c * exponent - dimension / 2)
        - pt.gammaln(c * exponent)
    )


@_rule(pm.StudentT)
def _student_t(c: Variable, nu: Variable, mu: Variable, sigma: Variable) -> Variable:
    return _student(c, nu, 1) + (1 - c) * pt.log(sigma)


@_rule(pm.HalfStudentT)
def _half_student_t(c: Variable, nu: Variable, sigma: Variable) -> Variable:
    return _student(c, nu, 1) + (1 - c) * pt.log(sigma / 2)


@_rule(pm.Cauchy)
def _cauchy(c: Variable, location: Variable, scale: Variable) -> Variable:
    return _student(c, np.float64(1), 1) + (1 - c) * pt.log(scale)


@_rule(pm.HalfCauchy)
def _half_cauchy(c: Variable, scale: Variable) -> Variable:
    return _student(c, np.float64(1), 1) + (1 - c) * pt.log(scale / 2)


@_rule(pm.Laplace)
def _laplace(c: Variable, mu: Variable, b: Variable) -> Variable:
    return (1 - c) * pt.log(2 * b) - pt.log(c)


@_rule(pm.AsymmetricLaplace)
def _asymmetric_laplace(c: Variable, b: Variable, kappa: Variable, mu: Variable) -> Variable:
    return (1 - c) * pt.log((kappa + 1 / kappa) / b) - pt.log(c)


@_rule(pm.Logistic)
def _logistic(c: Variable, mu: Variable, s: Variable) -> Variable:
    return (1 - c) * pt.log(s) + betaln(c, c)


@_rule(pm.Gumbel)
def _gumbel(c: Variable, mu: Variable, beta: Variable) -> Variable:
    return (1 - c) * pt.log(beta) + pt.gammaln(c) - c * pt.log(c)


@_rule(pm.Uniform)
def _uniform(c: Variable, lower: Variable, upper: Variable) -> Variable:
    return (1 - c) * pt.log(upper - lower)


@_rule(pm.Exponential)
def _exponential(c: Variable, scale: Variable) -> Variable:
    return (1 - c) * pt.log(scale) - pt.log(c)


def _gamma_like(c: Variable, alpha: Variable, scale: Variable, shape: Variable) -> Variable:
    return (1 - c) * pt.log(scale) + pt.gammaln(shape) - shape * pt.log(c) - c * pt.gammaln(alpha)


@_rule(pm.Gamma)
def _gamma(c: Variable, alpha: Variable, scale: Variable) -> Variable:
    return _gamma_like(c, alpha, scale, _positive(c * (alpha - 1) + 1))


@_rule(pm.InverseGamma)
def _inverse_gamma(c: Variable, alpha: Variable, scale: Variable) -> Variable:
    return _gamma_like(c, alpha, scale, c * (alpha + 1) - 1)


@_rule(pm.Weibull)
def _weibull(c: Variable, alpha: Variable, scale: Variable) -> Variable:
    shape = _positive(c + (1 - c) / alpha)
    return (1 - c) * pt.log(scale / alpha) + pt.gammaln(shape) - shape * pt.log(c)


@_rule(pm.Pareto)
def _pareto(c: Variable, alpha: Variable, m: Variable) -> Variable:
    return c * pt.log(alpha) + (1 - c) * pt.log(m) - pt.log(c * (alpha + 1) - 1)


@_rule(pm.Beta)
def _beta(c: Variable, a: Variable, b: Variable) -> Variable:
    return betaln(_positive(c * (a - 1) + 1), _positive(c * (b - 1) + 1)) - c * betaln(a, b)


@_rule(pm.VonMises)
def _von_mises(c: Variable, mu: Variable, kappa: Variable) -> Variable:
    return pt.log(pt.ive(0, c * kappa)) - c * pt.log(pt.ive(0, kappa)) + (1 - c) * LOG_2PI


@_rule(pm.Dirichlet)
def _dirichlet(c: Variable, a: Variable) -> Variable:
    return _log_beta(_positive(c * (a - 1) + 1)) - c * _log_beta(a)


def _log_beta(x: Variable) -> Variable:
    return pt.gammaln(x).sum(axis=-1) - pt.gammaln(x.sum(axis=-1))


@_rule_for_logs(pm.LogNormal)
def _normal_logs(c: Variable, mu: Variable, sigma: Variable) -> Variable:
    return (1 - c) * (pt.log(sigma) + LOG_2PI / 2) - pt.log(c) / 2


@_rule_for_logs(pm.Gamma, pm.InverseGamma)
def _gamma_logs(c: Variable, alpha: Variable, scale: Variable) -> Variable:
    return pt.gammaln(c * alpha) - c * (alpha * pt.log(c) + pt.gammaln(alpha))


@_rule_for_logs(pm.Exponential)
def _exponential_logs(c: Variable, scale: Variable) -> Variable:
    return pt.gammaln(c) - c * pt.log(c)


@_rule_for_logs(pm.Weibull)
def _weibull_logs(c: Variable, alpha: Variable, scale: Variable) -> Variable:
    return (c - 1) * pt.log(alpha) + pt.gammaln(c) - c * pt.log(c)


@_rule_for_logs(pm.HalfNormal)
def _half_normal_logs(c: Variable, zero: Variable, sigma: Variable) -> Variable:
    return c / 2 * pt.log(4 / (np.pi * c)) + pt.gammaln(c / 2) - np.log(2)


@_rule_for_logs(pm.Beta)
def _beta_logits(c: Variable, a: Variable, b: Variable) -> Variable:
    return betaln(c * a, c * b) - c * betaln(a, b)


@_rule_for_logs(pm.Dirichlet)
def _dirichlet_logits(c: Variable, a: Variable) -> Variable:
    return _log_beta(c * a) - c * _log_beta(a)


def _half_log_determinant(cov: Variable) -> Variable:
    return pt.log(pt.diagonal(pt.linalg.cholesky(cov), axis1=-2, axis2=-1)).sum(axis=-1)


@_rule(pm.MvNormal)
def _mv_normal(c: Variable, mu: Variable, cov: Variable) -> Variable:
    per_axis = ((1 - c) * LOG_2PI - pt.log(c)) / 2
    return cov.shape[-1] * per_axis + (1 - c) * _half_log_determinant(cov)


@_rule(pm.MvStudentT)
def _mv_student_t(c: Variable, nu: Variable, mu: Variable, scale: Variable) -> Variable:
    return _student(c, nu, scale.shape[-1]) + (1 - c) * _half_log_determinant(scale)


@_rule(pm.Bernoulli)
def _bernoulli(c: Variable, p: Variable) -> Variable:
    if is_elementwise(p, ps.Sigmoid):  # as from logit_p, which takes half the work
        least = -abs(p.owner.inputs[0])
        return pt.softplus(c * least) - c * pt.softplus(least)
    return pt.log(pt.exp(c * pt.log(p)) + pt.exp(c * pt.log1p(-p)))


@_rule(pm.Categorical)
def _categorical(c: Variable, p: Variable) -> Variable:
    return pt.log(pt.exp(c * pt.log(pt.maximum(p, 1e-300))).sum(axis=-1))


@_rule(pm.Geometric)
def _geometric(c: Variable, p: Variable) -> Variable:
    return c * pt.log(p) - pt.log(-pt.expm1(c * pt.log1p(-p)))


_STEP, _FIRST, _LAST = 0.05, -20.0, 6.0


@_rule(pm.Poisson)
def _poisson(c: Variable, mu: Variable) -> Variable:
    """Interpolate a table of exact sums, which depends on the power alone, in the log mean."""
    grid = np.arange(_FIRST, _LAST + 1.5 * _STEP, _STEP)[:, None]
    means = np.exp(grid)
    stride = np.maximum(np.floor(np.sqrt(means) / 2.5), 1)
    counts = np.maximum(np.round(means) - 24 * stride, 0) + stride * np.arange(50)
    terms = stride * pt.exp(c * (counts * grid - means - special.gammaln(counts + 1)))
    table = pt.log(terms.sum(axis=1))
    slope = _STEP * c * (terms * (counts - means)).sum(axis=1) / terms.sum(axis=1)
    rise = table[1:] - table[:-1]
    square, cube = 3 * rise - 2 * slope[:-1] - slope[1:], slope[:-1] + slope[1:] - 2 * rise

    log_mean = pt.log(mu + 1e-300)
    position = (pt.clip(log_mean, _FIRST, _LAST) - _FIRST) / _STEP
    knot = pt.cast(disconnected_grad(pt.switch(pt.isnan(position), 0.0, position)), "int64")
    t = position - knot
    inside = table[knot] + t * (slope[knot] + t * (square[knot] + t * cube[knot]))
    # Beyond the table the mass is Normal, with a correction in 1 / mu.
    beyond = pt.maximum(log_mean - _LAST, 0.0)
    return inside + (1 - c) * beyond / 2 + (c**2 - 1) / (24 * c) * pt.expm1(-beyond) / np.exp(_LAST)
