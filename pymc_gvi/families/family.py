"""The public interface of a family, and the general methods that complete a user's own."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.families.base import LOG_2PI, BoundFamily, Context, Params, Symbols
from pymc_gvi.families.functions import FamilyFunctions
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern
from pymc_gvi.numerics.solvers.lbfgs import lbfgs

#: The most parameters for which steps can be scaled by an estimate of the Fisher information.
MAX_GENERAL_PARAMETERS = 600
#: The most coordinates for which ``logq`` is checked against the Jacobian of ``draw``.
MAX_CHECKED = 2000


class Family:
    """The shapes that q may take, on the unconstrained scale.

    To write a family, subclass this as a frozen dataclass and define :meth:`parameters`,
    :meth:`draw` and :meth:`logq`. Fields that are numbers, strings or arrays are saved with a
    fit. A family that holds anything else has to be passed again, as ``family=``.
    """

    def parameters(self, size: int) -> Params:
        """Return any member for ``size`` coordinates, as arrays that may take any real value."""
        raise NotImplementedError

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        """Map each row of standard Normal noise to a draw of the same size, in PyTensor."""
        raise NotImplementedError

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        """Return the normalised log density of each row of ``thetas``, in PyTensor."""
        raise NotImplementedError

    def move(self, params: Symbols, step: Symbols) -> Symbols | None:
        """Optionally, return the parameters after a step whose units are standard errors.

        Without it, steps are scaled numerically, which serves up to 600 parameters.
        """
        return None

    def bind(self, context: Context) -> BoundFamily:
        """Return the family for one model, or refuse."""
        name, size = type(self).__name__, context.layout.size
        needed = ("parameters", "draw", "logq")
        if missing := [x for x in needed if getattr(type(self), x) is getattr(Family, x)]:
            raise GVIError(f"The family {name} does not define {quoted(missing)}. Define them.")
        bound = UsersFamily(self, size)
        count = sum(x.size for x in bound.example().values())
        if count > MAX_GENERAL_PARAMETERS and type(self).move is Family.move:
            raise GVIError(
                f"The family {name} has {count} parameters for this model, and without a move "
                f"method at most {MAX_GENERAL_PARAMETERS} can be fitted. Define move."
            )
        bound.check_density()
        return bound


@dataclass(frozen=True)
class UsersFamily(BoundFamily):
    """A family from outside the package, for ``size`` coordinates."""

    family: Family
    size: int

    overfits = True
    moments = BoundFamily.sampled_moments

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.family).__name__

    @property
    def noise(self) -> Pattern:
        return self.pilot

    def example(self) -> Params:
        return {name: np.array(x, float) for name, x in self.family.parameters(self.size).items()}

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        return self.family.draw(params, noise)

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        return self.family.logq(params, thetas)

    def move(self, params: Symbols, step: Symbols) -> Symbols | None:
        return self.family.move(params, step)

    def from_gaussian(self, q: Gaussian) -> Params:
        """Minimise KL to the Gaussian, which is cheap and has no other optimum to fall into."""
        functions = self._functions
        noise = self.noise.noise(np.random.default_rng(0), 128)
        inverse = np.linalg.inv(q.core) if len(q.core) else None

        def evaluate(params: Params) -> tuple[float, np.ndarray]:
            thetas, entropy, _ = functions.forward(params, noise)
            with np.errstate(all="ignore"):
                gaps = thetas - q.mean
                slopes = gaps / q.sd**2 if inverse is None else gaps @ inverse.T @ inverse
                value = (gaps * slopes).sum() / (2 * len(noise)) - entropy
                gradient = functions.backward(params, noise, slopes / len(noise), -1, [])
                return value, functions.whiten(params, gradient)

        iterates = lbfgs(evaluate, functions.move, self.example(), tolerance=0.1)
        return deque(islice(iterates, 300), maxlen=1)[0][0]

    def check_density(self) -> None:
        """Refuse a ``logq`` that is not the density of ``draw``, since it gives a wrong fit."""
        if not 0 < self.size <= MAX_CHECKED:
            return
        params, step = self._functions.any_member(), 1e-5 * np.eye(self.size)
        for noise in np.random.default_rng(0).normal(size=(2, 1, self.size)):
            up, down, theta = (self._functions.draw(params, noise + x) for x in (step, -step, 0))
            logq = self._functions.logq(params, theta)
            if (theta.shape, logq.shape) != (noise.shape, (1,)):
                raise GVIError(
                    f"In the family {self.name}, draw must return the shape of its noise and logq "
                    f"one number for each row. They gave {theta.shape} and {logq.shape} for noise "
                    f"of shape {noise.shape}."
                )
            expected = -(noise**2 + LOG_2PI).sum() / 2 - np.linalg.slogdet((up - down) / 2e-5)[1]
            if not abs(logq[0] - expected) < 0.01:
                raise GVIError(
                    f"In the family {self.name}, logq is not the density of draw: it gives "
                    f"{logq[0]:.4g} where the change of variables gives {expected:.4g}. Include "
                    "the Jacobian of draw and the normalising constant."
                )

    @cached_property
    def _functions(self) -> FamilyFunctions:
        return FamilyFunctions(self)
