"""Draw a random variable at all draws of its parameters in one call.

Only for samplers that use up the same random numbers whatever their parameters. In any other, a
small change to one draw would reshuffle all later ones, and an automatic weight would not settle.
So counts are drawn with a seed for each draw.
"""

from copy import deepcopy
from typing import Any

import numpy as np
from pytensor.graph import Apply, Op
from pytensor.tensor.random import basic

from pymc_gvi.numerics.execute.elementwise import Kernel, working_dtype
from pymc_gvi.numerics.execute.kernels import Flags, align, kernel

#: NumPy refuses a higher rate, which a draw far from the posterior can have.
MAX_RATE = 1e18


def new_seeds(rng: np.random.Generator, draws: int) -> np.ndarray:
    return rng.integers(2**63, size=draws)


@kernel.register(basic.BernoulliRV)
@kernel.register(basic.CauchyRV)
@kernel.register(basic.ExponentialRV)
@kernel.register(basic.GumbelRV)
@kernel.register(basic.HalfNormalRV)
@kernel.register(basic.LaplaceRV)
@kernel.register(basic.LogisticRV)
@kernel.register(basic.LogNormalRV)
@kernel.register(basic.NormalRV)
@kernel.register(basic.UniformRV)
@kernel.register(basic.WeibullRV)
def _all_at_once(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if not batched[0] or batched[1]:
        return None
    ndim, dtype = 1 + node.outputs[1].ndim, working_dtype(node.outputs[1].dtype)

    def run(seeds: np.ndarray, size: Any, *values: np.ndarray) -> list[np.ndarray]:
        parameters = [align(x, flag, ndim) for x, flag in zip(values, batched[2:], strict=True)]
        if size is None:
            size = np.broadcast_shapes((1,) * ndim, *map(np.shape, parameters))[1:]
        # An Op with no kernel hands on a generator in the place of a seed.
        rng = np.random.default_rng(deepcopy(seeds[0]))
        drawn = op.rng_fn(rng, *parameters, (len(seeds), *size))
        return [new_seeds(rng, len(seeds)), np.asarray(drawn, dtype)]

    return run


@kernel.register(basic.CategoricalRV)
def _categories(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if not batched[0] or batched[1]:
        return None

    def run(seeds: np.ndarray, size: Any, p: np.ndarray) -> list[np.ndarray]:
        edges = align(p, batched[2], 2 + node.outputs[1].ndim).cumsum(axis=-1)[..., :-1]
        shape = p.shape[batched[2] : -1] if size is None else size
        rng = np.random.default_rng(deepcopy(seeds[0]))
        drawn = (rng.random((len(seeds), *shape, 1)) > edges).sum(axis=-1)
        return [new_seeds(rng, len(seeds)), drawn]

    return run


def _poisson(rng: np.random.Generator, rate: np.ndarray, size: Any) -> np.ndarray:
    return rng.poisson(np.nan_to_num(rate).clip(0, MAX_RATE), size)


def _negative_binomial(rng: np.random.Generator, n: Any, p: Any, size: Any) -> np.ndarray:
    return _poisson(rng, rng.standard_gamma(n + 0 * p, size) * (1 - p) / p, size)


def _binomial(rng: np.random.Generator, n: Any, p: Any, size: Any) -> np.ndarray:
    return rng.binomial(np.asarray(n, int), p, size)


_COUNTS: dict[type, Kernel] = {
    basic.PoissonRV: _poisson,
    basic.NegBinomialRV: _negative_binomial,
    basic.BinomialRV: _binomial,
}


def sampler(op: Op) -> Kernel:
    """Return an Op's function of a generator, its parameters and a size."""
    return _COUNTS.get(type(op), op.rng_fn)


@kernel.register(basic.BinomialRV)
@kernel.register(basic.NegBinomialRV)
@kernel.register(basic.PoissonRV)
def _counts(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if not batched[0]:
        return None

    def run(seeds: np.ndarray, *values: Any) -> list[np.ndarray]:
        rngs, drawn = [np.random.default_rng(deepcopy(seed)) for seed in seeds], []
        for i, rng in enumerate(rngs):
            size, *given = (
                x[i] if flag else x for x, flag in zip(values, batched[1:], strict=True)
            )
            drawn.append(sampler(op)(rng, *given, None if size is None else tuple(size)))
        return [new_seeds(rngs[0], len(seeds)), np.array(drawn)]

    return run
