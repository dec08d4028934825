"""A whole path of the chains as one JAX program.

A path only proposes, and NumPy decides in double precision whether to accept. So the program may
work in single precision, and no fault in it can change what the chains converge to.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from pytensor.graph import Variable

from pymc_gvi.errors import import_extra, log
from pymc_gvi.inference.draw.frames import Frame
from pymc_gvi.numerics.execute.backend import as_jax
from pymc_gvi.numerics.solvers.hamiltonian import Chains, Path, travel
from pymc_gvi.numerics.solvers.metric import Metric


def compiled_path(frame: Frame, chains: Chains) -> Path | None:
    """Return a path that agrees with the chains' own, or None if JAX cannot give one."""
    if frame.map is None or (found := frame.map.graph()) is None:
        return None
    if find_spec("jax") is None:
        _advise()
        return None
    units = chains.metric.units(chains.state.points)
    trial = chains.metric, units, 0 * units, np.full((len(units), 1), chains.step_size / 2), 2
    with np.errstate(all="ignore"):
        expected = chains.path(*trial)[1]
    for is_double in (False, True):
        path = _Path(frame, is_double)
        try:
            path.compile(*found, *trial)
        except (NotImplementedError, TypeError, ValueError, IndexError) as reason:  # JAX's refusals
            log.info(f"The chains stay in NumPy, since JAX cannot run this model: {reason!s:.80}")
            return None
        # The momenta have a unit spread.
        if np.mean(np.abs(path(*trial)[1] - expected).mean(axis=1) < 0.003) > 0.8:
            return path
    return None


@cache
def _advise() -> None:
    log.info(
        "With JAX installed, each further step of these chains would be about 5 times as quick."
    )


class _Path:
    """Runs half of the chains on each of two threads, since XLA keeps small arrays on one core."""

    def __init__(self, frame: Frame, is_double: bool) -> None:
        self._jax, self._pool = import_extra("jax", "jax"), ThreadPoolExecutor(2)
        self._frame, self._is_double = frame, is_double

    def compile(self, inputs: list[Variable], energy: Variable, *example: Any) -> None:
        jax = self._jax

        def path(evidence: Sequence[Any], *arguments: Any) -> Any:
            force = jax.vmap(jax.grad(lambda point: potential(point, *evidence)[0]))
            return travel(jax.lax.fori_loop, self._frame.through(force), *arguments)

        with jax.enable_x64(self._is_double):
            potential = as_jax(inputs, [energy], self._is_double)
            lowered = jax.jit(path).lower(*self._halves(*example)[0])
            self._program = lowered.compile({"xla_backend_optimization_level": 1})

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        results = self._pool.map(self._run, self._halves(*arguments))
        return [np.concatenate(x, dtype=float) for x in zip(*results, strict=True)]

    def _run(self, arguments: tuple) -> list[np.ndarray]:
        with self._jax.enable_x64(self._is_double):
            return list(map(np.asarray, self._program(*arguments)))

    def _halves(self, metric: Metric, *arguments: Any) -> list[tuple]:
        assert self._frame.map
        (*arrays, steps), metric = arguments, metric._replace(longest=1.0)
        halves = zip(*(np.split(x, 2) for x in arrays), strict=True)
        return [(self._frame.map.evidence, metric, *x, steps) for x in halves]
