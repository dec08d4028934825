"""Keep a fit and its chains in the basin of one optimum."""

from dataclasses import dataclass

import numpy as np

from pymc_gvi.solvers.gaussian import Gaussian
from pymc_gvi.solvers.newton import Energy

#: The distances, in sds, at which a fence may stand. No mass that matters lies beyond the last.
PLACES = np.linspace(0, 5, 26)[:, None]
#: The energy that a fence adds at one sd beyond it.
STIFFNESS = 50.0


@dataclass(frozen=True, eq=False)
class Fence:
    """Energy that rises beyond the plane ``normal @ theta = offset``, and is zero before it.

    ``normal`` is scaled so that the distance from the plane is in the fit's sds.
    """

    normal: np.ndarray
    offset: float

    @classmethod
    def across(cls, energy: Energy, q: Gaussian, normal: np.ndarray) -> "Fence":
        """Stop q from moving along ``normal``, at the ridge of the cheapest way to do so."""
        whitened = np.hstack([x.reshape(1, -1) for x in q.whiten(normal[None])])
        sd = float(np.linalg.norm(whitened))
        line = q.mean + PLACES * q.scale(whitened / sd)
        ridge = max(int(energy(line)[0].argmax()), len(line) // 3)
        return cls(normal / sd, float(normal @ line[ridge] / sd))

    def energy(self, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        beyond = (thetas[:, : len(self.normal)] @ self.normal - self.offset).clip(0)
        return STIFFNESS * beyond**2, 2 * STIFFNESS * np.outer(beyond, self.normal)
