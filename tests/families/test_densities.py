"""Every family's density, against the change of variables in its own draws."""

import numpy as np
import pytest
from scipy import optimize, stats

from pymc_gvi.families.conditional_density import BoundConditional
from pymc_gvi.families.fullrank import BoundFullRank
from pymc_gvi.families.functions import FamilyFunctions, flatten
from pymc_gvi.families.lowrank import BoundLowRank
from pymc_gvi.families.meanfield import BoundMeanField

BLOCKS, LOCAL = np.array([[0, 5], [2, -1]]), np.array([0, 1, 1, 1, 0])
FAMILIES = [
    BoundMeanField(6),
    BoundFullRank(6),
    BoundLowRank(6, 2),
    BoundConditional(6, np.array([4, 1, 3]), BLOCKS, 2, 1, 3, LOCAL, np.full(6, -1)),
]


@pytest.fixture(params=FAMILIES, ids=lambda family: family.name)
def member(request):
    family, rng = FamilyFunctions(request.param), np.random.default_rng(0)
    params = {name: np.zeros(shape) for name, shape in family.shapes.items()}
    size = len(flatten(list(params.values())))
    for _ in range(3):
        params = family.move(params, rng.normal(0, 0.1, size))
    return family, params


def test_log_density_matches_the_jacobian_of_the_draws(member):
    family, params = member
    real = family.family.noise.order >= 0
    for noise in np.random.default_rng(1).normal(size=(3, len(real))):
        jacobian = optimize.approx_fprime(noise, lambda e: family.draw(params, e[None])[0])[:, real]
        theta = family.draw(params, noise[None])
        if jacobian.shape == (6, 6):
            expected = stats.norm.logpdf(noise[real]).sum() - np.linalg.slogdet(jacobian)[1]
        else:
            expected = stats.multivariate_normal(params["mean"], jacobian @ jacobian.T).logpdf(
                theta
            )
        assert family.logq(params, theta)[0] == pytest.approx(expected, abs=1e-5)


def test_entropy_is_minus_the_mean_log_density(member):
    family, params = member
    thetas, entropy, _ = family.forward(
        params, family.family.noise.noise(np.random.default_rng(1), 256)
    )
    assert entropy == pytest.approx(-family.logq(params, thetas).mean(), abs=1e-8)


def test_a_step_of_zero_changes_nothing(member):
    family, params = member
    noise = family.family.noise.noise(np.random.default_rng(1), 32)
    moved = family.move(params, 0 * flatten(list(params.values())))
    np.testing.assert_allclose(family.draw(moved, noise), family.draw(params, noise), atol=1e-12)
