"""Every distribution that PyMC exports, as a likelihood under a robust loss and as a prior."""

import inspect

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_gvi as gvi
from pymc_gvi.compat import PYMC_6
from pymc_gvi.graph.distributions import is_discrete
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import prior_term
from pymc_gvi.inference.objective.scored import Scored

POWER, EYE = 1.5, np.eye(2)
RING = np.roll(np.eye(4, dtype=int), 1, 0) + np.roll(np.eye(4, dtype=int), -1, 0)
MV_START = {"init_dist": pm.MvNormal.dist(np.zeros(2), EYE), "steps": 3}
START = {"init_dist": pm.Normal.dist(), "steps": 4}
TWO = "Beta BetaBinomial Cauchy Gamma Gumbel InverseGamma Kumaraswamy Laplace Logistic LogNormal"
TWO += " Lognormal Moyal NegativeBinomial Normal Pareto Rice VonMises Wald Weibull LogitNormal"
ONE = "ChiSquared Exponential HalfCauchy HalfNormal Poisson"

#: The arguments of each distribution, given a number a near 2.
ARGUMENTS = (
    {name: lambda a: [a, 1.5] for name in TWO.split()}
    | {name: lambda a: [a] for name in ONE.split()}
    | {
        "AR": lambda a: {"rho": [a / 4], **START},
        "AsymmetricLaplace": lambda a: {"kappa": a, "mu": 0, "b": 1},
        "Bernoulli": lambda a: [a / 3],
        "BetaBinomial": lambda a: {"alpha": a, "beta": 3, "n": 60},
        "Binomial": lambda a: [60, a / 5],
        "CAR": lambda a: [np.zeros(4), RING, 0.5, a],
        "Categorical": lambda a: [pt.stack([a, 1, 2]) / (a + 3)],
        "Censored": lambda a: [pm.Poisson.dist(a), 2, None],
        "ChiSquared": lambda a: [a + 1],
        "CustomDist": lambda a: {"dist": lambda size: pm.Normal.dist(size=size)},
        "DiracDelta": lambda a: [1.0],
        "Dirichlet": lambda a: [a * np.ones(3)],
        "DirichletMultinomial": lambda a: [4, a * np.ones(3)],
        "DiscreteUniform": lambda a: [-3, 70],
        "DiscreteWeibull": lambda a: [a / 2.5, 1.2],
        "EulerMaruyama": lambda a: {
            "dt": 1.0,
            "sde_fn": lambda x, s: (-x, s),
            "sde_pars": (a,),
            **START,
        },
        "ExGaussian": lambda a: {"nu": a},
        "Flat": lambda a: [],
        "GARCH11": lambda a: {
            "omega": a,
            "alpha_1": 0.2,
            "beta_1": 0.3,
            "initial_vol": 1,
            "steps": 4,
        },
        "GaussianRandomWalk": lambda a: {"sigma": a, **START},
        "Geometric": lambda a: [a / 9],
        "HalfFlat": lambda a: [],
        "HalfStudentT": lambda a: [4, a],
        "HurdleGamma": lambda a: [0.7, a, 1.5],
        "HurdleLogNormal": lambda a: [0.7, a, 0.5],
        "HurdleNegativeBinomial": lambda a: [0.7, a, 1.5],
        "HurdlePoisson": lambda a: [0.7, a],
        "HyperGeometric": lambda a: [100, 70, 50],
        "ICAR": lambda a: [RING, a],
        "Interpolated": lambda a: [np.linspace(0, 4, 5), np.array([0.1, 1, 3, 1, 0.1])],
        "KroneckerNormal": lambda a: {"mu": a * np.ones(4), "covs": [EYE, EYE]},
        "LKJCholeskyCov": lambda a: {"eta": 2, "n": 2, "sd_dist": pm.Exponential.dist(a, shape=2)},
        "LKJCorr": lambda a: {"eta": 2, "n": 2},
        "MatrixNormal": lambda a: {"mu": a * EYE, "rowcov": EYE, "colcov": EYE},
        "Mixture": lambda a: [[0.7, 0.3], [pm.Poisson.dist(20 * a), pm.DiracDelta.dist(31)]],
        "Multinomial": lambda a: [4, pt.stack([a, 1, 2]) / (a + 3)],
        "MvGaussianRandomWalk": lambda a: {"mu": np.zeros(2), "cov": a * EYE, **MV_START},
        "MvNormal": lambda a: [np.zeros(2), a * EYE],
        "MvStudentT": lambda a: {"nu": 5, "mu": np.zeros(2), "scale": a * EYE},
        "MvStudentTRandomWalk": lambda a: {
            "nu": 5,
            "mu": np.zeros(2),
            "scale": a * EYE,
            **MV_START,
        },
        "NormalMixture": lambda a: {"w": [0.3, 0.7], "mu": a * np.array([-1, 2]), "sigma": 1},
        "OrderedLogistic": lambda a: {"eta": a, "cutpoints": [0.0, 1, 3]},
        "OrderedMultinomial": lambda a: {"eta": a, "cutpoints": [0.0, 3], "n": 4},
        "OrderedProbit": lambda a: {"eta": a, "cutpoints": [0.0, 1, 3]},
        "PolyaGamma": lambda a: [1, a],
        "RandomWalk": lambda a: {"innovation_dist": pm.Laplace.dist(0, a), **START},
        "Simulator": lambda a: [lambda rng, size: rng.normal(size=size)],
        "SkewNormal": lambda a: {"alpha": a},
        "SkewStudentT": lambda a: {"a": a, "b": 3, "mu": 0, "sigma": 1},
        "StickBreakingWeights": lambda a: {"alpha": a, "K": 2},
        "StudentT": lambda a: {"nu": 4, "sigma": a},
        "Triangular": lambda a: {"lower": 0, "upper": 5, "c": a},
        "Truncated": lambda a: [pm.Poisson.dist(a), 1, 9],
        "TruncatedNormal": lambda a: {"mu": a, "lower": 1, "upper": 5},
        "Uniform": lambda a: [0, a + 1],
        "Wishart": lambda a: {"nu": 5, "V": EYE},
        "ZeroInflatedBinomial": lambda a: [0.7, 60, a / 5],
        "ZeroInflatedNegativeBinomial": lambda a: [0.7, a, 1.5],
        "ZeroInflatedPoisson": lambda a: [0.7, a],
        "ZeroSumNormal": lambda a: {"sigma": a, "shape": (3,)},
    }
)
NOT_DISTRIBUTIONS = {
    "Continuous",
    "Discrete",
    "Distribution",
    "SymbolicRandomVariable",
    "DensityDist",
}
NAMES = sorted(
    x for x in set(pm.distributions.__all__) - NOT_DISTRIBUTIONS if inspect.isclass(getattr(pm, x))
)
#: What has no density, or none with a finite integral of its power.
NO_ROBUST_LOSS = {"Flat", "HalfFlat", "ICAR", "Simulator", "DiracDelta"}
#: What PyMC scores as one joint row only.
ONE_ROW = {"KroneckerNormal", "LKJCholeskyCov"} | (set() if PYMC_6 else {"LKJCorr", "MatrixNormal"})
NO_PRIOR = {"Simulator"}


def skip_what_pymc_cannot_score(name):
    if name == "PolyaGamma":
        pytest.importorskip("polyagamma")
    if name == "Wishart" and not PYMC_6:
        pytest.skip("PyMC 5 has no usable Wishart")


def make(name, a, **options):
    given = ARGUMENTS[name](a)
    if isinstance(given, dict):
        return getattr(pm, name)("x", **given | options)
    return getattr(pm, name)("x", *given, **options)


def run(outputs, inputs=()):
    return pytensor.function(list(inputs), outputs, mode="FAST_COMPILE", on_unused_input="ignore")


def example(name):
    """Return the distribution at a = 2, and data for it."""
    with pm.Model() as model:
        make(name, pt.constant(2.0))
    rv = model["x"]
    if name in NO_ROBUST_LOSS:
        return rv, np.ones((3, 4) if name == "ICAR" else 3)
    return rv, pm.draw(rv, 3, random_seed=0, mode="FAST_COMPILE")


def exact_integral(rv):
    """Sum or integrate PyMC's own density on a fine grid, or average it over PyMC's draws."""
    if rv.ndim:
        draws = pm.draw(rv, 4000, random_seed=1, mode="FAST_COMPILE")
        return np.mean(np.exp((POWER - 1) * run(pm.logp(rv, draws))())), 0.06
    if is_discrete(rv):
        return np.exp(POWER * run(pm.logp(rv, np.arange(-10, 500)))()).sum(), 2e-3
    grid = np.sinh(np.linspace(-12, 12, 400_000))
    density = np.nan_to_num(np.exp(POWER * run(pm.logp(rv, grid))()))
    return np.trapezoid(density, grid), 5e-3


QUICK = {"AR", "Censored", "Flat", "Gamma", "HurdleGamma", "Mixture", "MvNormal", "Poisson"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in NAMES]
)
def test_as_a_likelihood(name):
    skip_what_pymc_cannot_score(name)
    rv, data = example(name)
    is_joint = name in ONE_ROW
    is_series = name in ("AR", "GARCH11", "EulerMaruyama") or name.endswith("Walk")
    shape = {"shape": data.shape} if name == "ZeroSumNormal" else {}
    loss = gvi.BetaLoss(POWER, 1)

    def log_integral():
        with pm.Model() as model:
            a = pm.Normal("a", 2, 0.1)
            if name in ("Flat", "HalfFlat", "LKJCholeskyCov"):
                make(name, a, **({} if name == "LKJCholeskyCov" else {"shape": 3}))
                model = pm.observe(model, {"x": data[0] if name == "LKJCholeskyCov" else data})
            else:
                make(name, a, observed=data[0] if is_series or is_joint else data, **shape)
        graph = ModelGraph(model)
        term = Scored.of(graph.scorable["x"], loss).term
        return term.pointwise(["log_integral"], np.array([[2.0]]), POWER)[0].ravel()[-1], graph

    if name in NO_ROBUST_LOSS | ONE_ROW:
        with pytest.raises(gvi.GVIError, match="'x'"):
            log_integral()
        return
    found, graph = log_integral()
    if is_series:
        step = graph.observations["x"].rv
        values = [
            x[0] for x in graph.observations["x"].evaluate(step.owner.op.dist_params(step.owner))
        ]
        rv = getattr(step.owner.op, "rv_op", step.owner.op)(*(x[-1] for x in values))
    exact, tolerance = exact_integral(rv)
    if name in ("HurdleGamma", "HurdleLogNormal"):
        exact += 0.3**POWER
    assert np.exp(found) == pytest.approx(exact, rel=tolerance)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(set(NAMES) - NO_PRIOR))
def test_as_a_prior(name):
    skip_what_pymc_cannot_score(name)
    with pm.Model() as model:
        make(name, pm.Normal("a", 2, 0.1))
    graph = ModelGraph(model)
    size = graph.layout.size
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, (2, size))
    noise[:, 1:] *= name != "DiracDelta"
    thetas = graph.with_start_state(graph.start[:size] + noise)
    values, slopes = prior_term(graph, list(graph.free), "numpy").total(thetas)
    logp = run(model.logp(), model.value_vars)

    def exact(theta):
        point = {slot.value_name: slot.read(theta[None])[0] for slot in graph.layout}
        return -logp(*(point[x.name].astype(x.dtype) for x in model.value_vars))

    np.testing.assert_allclose(values, [exact(x) for x in thetas], rtol=1e-6)
    steps = 1e-5 * np.eye(graph.layout.width)[: 1 if name == "DiracDelta" else size]
    differences = [(exact(thetas[0] + x) - exact(thetas[0] - x)) / 2e-5 for x in steps]
    np.testing.assert_allclose(slopes[0, : len(steps)], differences, rtol=1e-4, atol=1e-4)
