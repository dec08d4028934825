"""Keep a fit and its chains in the basin of one optimum."""

from dataclasses import dataclass

import numpy as np
from pytensor.graph import Variable

from pymc_gvi.graph.term import Gradient
from pymc_gvi.numerics.solvers.centring import Centring
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.numerics.solvers.newton import Energy

#: The distances, in sds, at which a fence may stand. No mass that matters lies beyond the last.
PLACES = np.linspace(0, 5, 26)[:, None]
#: The energy that a fence adds at one sd beyond it.
STIFFNESS = 50.0


@dataclass(frozen=True, eq=False)
class Fence:
    """Energy that rises beyond the plane ``normal @ theta = offset``, and is zero before it.

    ``normal`` is scaled so that the distance from the plane is in the fit's sds. ``height`` is
    how far the energy has risen from the optimum to the plane.
    """

    normal: np.ndarray
    offset: float
    height: float = np.inf
    #: The scale that it keeps from zero, if it is such a floor.
    column: int | None = None

    calls = 3

    @classmethod
    def across(cls, energy: Energy, centring: Centring, normal: np.ndarray) -> "Fence":
        """Stop a fit from moving along ``normal``, at the ridge of the cheapest way to do so."""
        q = centring.tangent(centring.q)
        whitened = q.pull(normal[None])
        sd = float(np.linalg.norm(whitened))
        noise = PLACES * whitened / sd
        energies = centring.energy(energy)(centring.q.mean + centring.q.scale(noise))[0]
        first = len(noise) // 3
        ridge = first + int(np.argmax(np.r_[np.diff(energies[first:]) < 0, True]))
        offset = float(normal @ centring.draws(noise)[ridge] / sd)
        return cls(normal / sd, offset, float(energies[ridge] - energies[: ridge + 1].min()))

    @classmethod
    def below(cls, q: Gaussian, column: int) -> "Fence":
        """Stop one coordinate from falling far below ``q``."""
        normal = (np.arange(len(q.mean)) == column) / -q.sd[column]
        return cls(normal, float(normal @ q.mean + PLACES.max()), column=column)

    def allows(self, theta: np.ndarray) -> bool:
        return bool(theta @ self.normal < self.offset)

    def cost(self) -> int:
        return len(self.normal)

    def total(self, thetas: np.ndarray, gradient: Gradient = True) -> tuple[np.ndarray, np.ndarray]:
        beyond = (thetas[:, : len(self.normal)] @ self.normal - self.offset).clip(0)
        return STIFFNESS * beyond**2, 2 * STIFFNESS * np.outer(beyond, self.normal)

    def graph(self, theta: Variable, state: Variable) -> Variable:
        return STIFFNESS * (theta @ self.normal - self.offset).clip(0, np.inf) ** 2
