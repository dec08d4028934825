"""A whole path of the chains as one JAX program.

A path only proposes, and NumPy decides in double precision whether to accept. So the program may
work in single precision, and no fault in it can change what the chains converge to.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from typing import Any

import numpy as np

from pymc_gvi.errors import import_extra, log
from pymc_gvi.inference.draw.frames import Frame, ModelFrame
from pymc_gvi.numerics.execute.backend import as_jax
from pymc_gvi.numerics.solvers.hamiltonian import Chains, State, travel
from pymc_gvi.numerics.solvers.metric import Metric

#: The programs that are kept, for other modes, folds and fits of a model of the same form.
MOST_KEPT = 8

_programs: dict[bytes, Future] = {}


def compiling(frame: Frame, chains: Chains) -> Iterator[None]:
    """Begin to compile on another thread and yield. Then give the chains the path, if it agrees."""
    if not isinstance(frame, ModelFrame) or frame.map.graph is None:
        return
    if find_spec("jax") is None:
        return _advise()
    for is_double in (False, True):
        try:
            path = _Path(frame, is_double, _trial(chains))
        except (NotImplementedError, TypeError, ValueError, IndexError) as reason:  # JAX's refusals
            return log.info(f"The chains stay in NumPy, since JAX refuses: {reason!s:.80}")
        if not is_double:
            yield
        with np.errstate(all="ignore"):
            ours, theirs = (x(*_trial(chains))[1] for x in (path, chains.path))
        # The momenta have a unit spread.
        if np.mean(np.abs(ours - theirs).mean(axis=1) < 0.003) > 0.8:
            chains.path = path
            return


def _trial(chains: Chains) -> tuple:
    units = chains.metric.units(chains.state.points)
    sizes = np.full((len(units), 1), chains.step_size / 2)
    return chains.metric, units, 0 * units, sizes, sizes, 1


@cache
def _advise() -> None:
    log.info("With JAX installed, each further step of these chains would be a few times as quick.")


class _Path:
    """Runs half of the chains on each of two threads, since XLA keeps small arrays on one core."""

    def __init__(self, frame: ModelFrame, is_double: bool, example: tuple) -> None:
        global _programs
        self._jax = jax = import_extra("jax", "jax")
        self._frame, self._is_double, self._pool = frame, is_double, ThreadPoolExecutor(2)

        def path(given: Sequence[Any], *arguments: Any) -> Any:
            force = jax.vmap(jax.grad(lambda point: potential(point, *given)[0]))
            return travel(jax.lax.fori_loop, frame.through(force), *arguments)

        # In single precision, a bound near the largest double becomes infinite, which serves too.
        with jax.enable_x64(is_double), np.errstate(over="ignore"):
            inputs, energy = frame.map.graph
            potential, data = as_jax(inputs, [energy], is_double)
            self._data = [jax.numpy.asarray(x) for x in data]
            lowered = jax.jit(path).lower(*self._halves(*example)[0])
        key = sha256(lowered.as_text().encode()).digest()
        options = {"xla_backend_optimization_level": 1}
        self._program = _programs.get(key) or self._pool.submit(lowered.compile, options)
        _programs = dict([*_programs.items(), (key, self._program)][-MOST_KEPT:])

    def __call__(self, metric: Metric, *arguments: Any) -> tuple[np.ndarray, np.ndarray, State]:
        results = self._pool.map(self._run, self._halves(metric, *arguments))
        units, momenta, slopes = np.concatenate(list(results), axis=1, dtype=float)
        values, draws = self._frame.values(points := metric.points(units))
        return units, momenta, State(points, values, slopes, draws)

    def _run(self, arguments: tuple) -> list[np.ndarray]:
        with self._jax.enable_x64(self._is_double):
            return list(map(np.asarray, self._program.result()(*arguments)))

    def _halves(self, metric: Metric, *arguments: Any) -> list[tuple]:
        (*arrays, steps), metric = arguments, metric._replace(longest=1.0)
        halves = zip(*(np.split(x, 2) for x in arrays), strict=True)
        return [([*self._frame.map.evidence, *self._data], metric, *x, steps) for x in halves]
