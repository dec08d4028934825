"""What a robust loss under an automatic weight takes from the fit: a scale and a tether by row."""

from dataclasses import dataclass

import numpy as np

from pymc_gvi.graph.term import Setting, Term
from pymc_gvi.losses.base import LOWEST_POWER

#: A row's weight follows its log density for this many nats either side of the fit.
TETHER = 3.0
#: A row's scale fades once the mildest power gives it less weight than this at the fit.
FADING = 0.1
#: No row's scale is further than this from the typical one, as a log.
WIDEST = 100.0


@dataclass(frozen=True)
class Anchor:
    """A full draw near the fit.

    Attributes
    ----------
    level
        The log pull of the typical row there, which has a scale of 1.
    is_tethered
        Whether the rows' weights are tied to those at this draw. Otherwise a parameter that few
        rows carry could give those up and wander in its prior.
    """

    theta: tuple[float, ...]
    level: float = 0.0
    is_tethered: bool = False

    def setting(self, term: Term, power: float) -> Setting:
        names = ["log_pull"] * ("log_pull" in term.names) + ["height", "weight"] * self.is_tethered
        values = term.pointwise(names, np.array([self.theta]), power) if names else []
        found, arrays = {x: y[0] for x, y in zip(names, values, strict=True)}, {}
        if "log_pull" in found:
            gaps = np.nan_to_num(self.level - found["log_pull"])
            # An outlier keeps a pull that is small for a Normal, but not in a log's long tail.
            mild = np.nan_to_num(found.get("weight", 1.0)) ** ((LOWEST_POWER - 1) / (power - 1))
            say = np.minimum(mild / FADING, 1) ** 2
            arrays["row_scale"] = say * np.exp(gaps.clip(-WIDEST, WIDEST))
        if self.is_tethered:
            arrays |= {"lowest": found["height"] - TETHER, "highest": found["height"] + TETHER}
        return Setting(power, arrays)
