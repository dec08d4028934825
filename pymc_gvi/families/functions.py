"""A family's graphs and their gradients, as functions of arrays."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.link.c.type import Generic

from pymc_gvi.families.base import BoundFamily, Params
from pymc_gvi.numerics.execute.callback import Callback
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.solvers.hamiltonian import Force, Potential

Moments = tuple[np.ndarray, np.ndarray]

#: Keeps a step finite along parameters that have the same effect on q.
FISHER_DAMPING = 0.01


class FamilyFunctions:
    """Each function is built when it is first called.

    Parameters
    ----------
    marginals
        The coordinates of each block that a divergence is taken on.
    """

    def __init__(self, family: BoundFamily, marginals: Sequence[np.ndarray] = ()) -> None:
        self.family, self._marginals = family, marginals
        self.example = family.example()
        self.shapes = {name: x.shape for name, x in self.example.items()}
        self._params = self._symbols()
        self._noise = pt.tensor("noise", shape=(None, len(family.noise.order)), dtype="float64")
        self._thetas = pt.tensor("thetas", shape=(None, family.size), dtype="float64")

    def draw(self, params: Params, noise: np.ndarray) -> np.ndarray:
        return self._draw(params, noise)[0]

    def forward(self, params: Params, noise: np.ndarray) -> tuple[np.ndarray, float, list[Moments]]:
        """Return the draws, the entropy, and the moments of each marginal."""
        thetas, entropy, *moments = self._forward(params, noise)
        return thetas, float(entropy), list(zip(moments[::2], moments[1::2], strict=True))

    def backward(
        self,
        params: Params,
        noise: np.ndarray,
        thetas: np.ndarray,
        entropy: float,
        moments: Sequence[Moments],
    ) -> list[np.ndarray]:
        """Carry gradients with respect to the results of :meth:`forward` back to the parameters."""
        parts = [part for pair in moments for part in pair]
        return self._backward(params, noise, thetas, np.array(float(entropy)), *parts)

    def logq(self, params: Params, thetas: np.ndarray) -> np.ndarray:
        return self._logq(params, thetas)[0]

    def draw_with_logq(self, params: Params, noise: np.ndarray) -> list[np.ndarray]:
        return self._draw_with_logq(params, noise)

    def potential(self, params: Params, energy: Callable) -> tuple[Potential, Force]:
        """Return the potential of the noise that q maps to draws from ``exp(-energy)``.

        Also returns a cheaper function for its gradient alone.

        It is ``energy(T z) + log q(T z) + |z|^2 / 2`` (Hoffman et al., 2019), in one program.
        """
        fixed, noise = {name: pt.constant(x) for name, x in params.items()}, self._noise
        thetas, function = self.family.draw(fixed, noise), Generic()()
        rest = self.family.own_logq(fixed, noise) + (noise**2).sum(axis=1) / 2
        energies, slopes = Callback([rest, thetas])(function, thetas)
        gradient = pt.grad(None, noise, known_grads={thetas: slopes, rest: pt.ones_like(rest)})
        program = Program([function, noise], [energies + rest, gradient, thetas])
        force, of_energy = Program([function, noise], [gradient]), partial(energy, gradient="only")
        return partial(program, energy), lambda points: force(of_energy, points)[0]

    def slope(self, params: Params, thetas: np.ndarray) -> np.ndarray:
        """Return the gradient of log q with respect to each draw."""
        return self._slope(params, thetas)[0]

    def score(self, params: Params, thetas: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        """Return the weighted sum of the gradients of log q at fixed draws."""
        return self._score(params, thetas, weights)

    def move(self, params: Params, step: np.ndarray) -> Params:
        if self._moved is None:
            return self.params_from(self.vector(params) + self._unit_steps(params) @ step)
        return dict(zip(self.shapes, self._move(params, *self.unflatten(step)), strict=True))

    def whiten(self, params: Params, gradient: Sequence[np.ndarray]) -> np.ndarray:
        """Turn a gradient with respect to the parameters into one with respect to a step."""
        if self._moved is None:
            return flatten(gradient) @ self._unit_steps(params)
        return flatten(self._whiten(params, *gradient, *map(np.zeros, self.shapes.values())))

    def moments(self, params: Params) -> tuple[np.ndarray, np.ndarray, Callable[[], np.ndarray]]:
        """Return the means, the sds, and a function for the covariance, which may be large."""
        mean, sd = self._mean_and_sd(params)
        return mean, sd, lambda: self._cov(params)[0]

    def any_member(self) -> Params:
        """Return parameters in general position, where no special shape can hide."""
        vector = self.vector(self.example)
        return self.params_from(vector + np.random.default_rng(0).uniform(-0.2, 0.2, len(vector)))

    def vector(self, params: Params) -> np.ndarray:
        return flatten([params[name] for name in self.shapes])

    def params_from(self, vector: np.ndarray) -> Params:
        return dict(zip(self.shapes, self.unflatten(vector), strict=True))

    def unflatten(self, vector: np.ndarray) -> list[np.ndarray]:
        parts = np.split(vector, self._ends[:-1])
        return [x.reshape(shape) for x, shape in zip(parts, self.shapes.values(), strict=True)]

    def _unit_steps(self, params: Params) -> np.ndarray:
        """Return an inverse root of the Fisher information: steps of one standard error."""
        noise = self.family.noise.noise(np.random.default_rng(0), 4 * int(self._ends[-1]) + 128)
        thetas = self.draw(params, noise)
        parts = self._each_score(*(params[name] for name in self.shapes), thetas)
        scores = np.nan_to_num(np.hstack([x.reshape(len(noise), -1) for x in parts]))
        sizes = np.sqrt(np.mean(scores**2, axis=0))
        sizes[~(sizes > 0) | np.isinf(sizes)] = 1
        values, vectors = np.linalg.eigh((scores / sizes).T @ (scores / sizes) / len(noise))
        return vectors / np.sqrt(values + FISHER_DAMPING) @ vectors.T / sizes[:, None]

    @cached_property
    def _each_score(self) -> Callable:
        theta, params = pt.tensor(shape=(self.family.size,), dtype="float64"), self._params
        logq = self.family.logq(params, theta[None]).sum()
        scores = pt.grad(logq, list(params.values()), disconnected_inputs="ignore")
        return Program([*params.values(), theta], scores, [theta])

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()])

    def _symbols(self) -> dict[str, Variable]:
        return {n: pt.tensor(n, shape=shape, dtype="float64") for n, shape in self.shapes.items()}

    def _function(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Callable:
        program = Program([*self._params.values(), *inputs], outputs)
        return lambda params, *rest: program(*(params[name] for name in self.shapes), *rest)

    def _pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], wrt: dict[str, Variable]
    ) -> Callable:
        slopes = [output.type() for output in outputs]
        total = pt.add(*((x * slope).sum() for x, slope in zip(outputs, slopes, strict=True)))
        gradient = pt.grad(total, list(wrt.values()), disconnected_inputs="ignore")
        steps = [] if wrt is self._params else wrt.values()
        return self._function([*inputs, *slopes, *steps], gradient)

    @cached_property
    def _results(self) -> list[Variable]:
        family, params = self.family, self._params
        moments = [part for index in self._marginals for part in family.marginal(params, index)]
        return [family.draw(params, self._noise), family.entropy(params, self._noise), *moments]

    @cached_property
    def _draw(self) -> Callable:
        return self._function([self._noise], self._results[:1])

    @cached_property
    def _forward(self) -> Callable:
        return self._function([self._noise], self._results)

    @cached_property
    def _backward(self) -> Callable:
        return self._pullback([self._noise], self._results, self._params)

    @cached_property
    def _mean_and_sd(self) -> Callable:
        return self._function([], self.family.moments(self._params)[:2])

    @cached_property
    def _cov(self) -> Callable:
        return self._function([], self.family.moments(self._params)[2:])

    @cached_property
    def _draw_with_logq(self) -> Callable:
        inputs = self._params, self._noise
        outputs = [self.family.draw(*inputs), self.family.own_logq(*inputs)]
        return self._function([self._noise], outputs)

    @cached_property
    def _logq(self) -> Callable:
        return self._function([self._thetas], [self.family.logq(self._params, self._thetas)])

    @cached_property
    def _slope(self) -> Callable:
        logq = self.family.logq(self._params, self._thetas)
        return self._function([self._thetas], [pt.grad(logq.sum(), self._thetas)])

    @cached_property
    def _score(self) -> Callable:
        logq = self.family.logq(self._params, self._thetas)
        return self._pullback([self._thetas], [logq], self._params)

    @cached_property
    def _moved(self) -> Any:
        """The symbols of a step and the parameters after it, if the family has natural steps."""
        step = self._symbols()
        moved = self.family.move(self._params, step)
        return moved and (step, [moved[name] for name in self.shapes])

    @cached_property
    def _move(self) -> Callable:
        step, moved = self._moved
        return self._function(list(step.values()), moved)

    @cached_property
    def _whiten(self) -> Callable:
        step, moved = self._moved
        return self._pullback([], moved, step)


def flatten(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])
