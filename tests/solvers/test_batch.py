import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize

from pymc_gvi.numerics.solvers.batch import inverse_curvatures, minimise_each

RNG = np.random.default_rng(0)
X, COUNTS = RNG.normal(size=(200, 3)), RNG.poisson(20, 200)
X[:, 0] = 1
MASKS = RNG.random((5, 200)) < 0.5


def energy(points, masks=MASKS):
    eta = points @ X.T
    return (masks * (np.exp(eta) - COUNTS * eta)).sum(axis=1), masks * (np.exp(eta) - COUNTS) @ X


def test_each_start_reaches_the_optimum_of_its_own_rows():
    def energy_of(places):
        return lambda points: energy(points, MASKS[places])

    found = minimise_each(energy_of, RNG.normal(0, 0.3, (5, 3)), lambda x, _: x / 100, 100)
    for point, mask in zip(found, MASKS, strict=True):
        best = optimize.minimize(lambda x, mask=mask: energy(x[None], mask)[0][0], [3, 0, 0])
        assert energy(point[None], mask)[0][0] - best.fun < 0.1


def test_the_measured_curvature_is_the_fisher_information():
    points = np.tile([3.0, 0, 0], (5, 1))
    found = inverse_curvatures(energy, points, np.arange(3), np.full(3, 1e-5))
    information = np.exp(3) * np.einsum("sr,ri,rj->sij", MASKS, X, X)
    assert_allclose(found @ information, np.tile(np.eye(3), (5, 1, 1)), atol=1e-3)
