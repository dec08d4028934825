"""Find the sets of rows that explain the data, and weigh them by their evidence."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_gvi.inference.locate.fitter import FEW_STEPS, Fitter
from pymc_gvi.inference.locate.outliers import strays
from pymc_gvi.inference.locate.outliers.rows import NEAR, Rows
from pymc_gvi.inference.runtime import finish
from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: A row within this distance, which for a Normal is in sds, pulls on a fit under a mild loss.
PULLING = 4.5
#: However unsure a fit is, a row lies at least this share as far out as at its nearest draw. In a
#: light tail a distance varies by factors, so its spread overstates how near it may be.
LEAST_SHARE = 0.25

#: Two fits are apart if some coordinate differs by this many sds.
APART = 3.0
#: A crude fit is weighed in earnest if its rough evidence trails the best by less than this.
ROUGH_GAP = 12.0
#: Rows that favour a fit by fewer nats than this do not tell it from another.
INDIFFERENCE = 3.0
#: The most times that an explanation is fitted and its rows are chosen again.
ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Explanation:
    """A fit that leaves some rows out.

    Attributes
    ----------
    distances
        How far each row lies from what the fit predicts, allowing for the fit's own uncertainty.
    evidence
        The log probability of all the data, if the far rows have a distribution of their own.
    """

    rows: Rows
    q: Gaussian
    distances: np.ndarray
    evidence: float = -np.inf

    @classmethod
    def of(cls, rows: Rows, q: Gaussian, draws: np.ndarray) -> "Explanation":
        distances = rows.distances(draws)
        scaled = distances.mean(axis=0) / np.sqrt(1 + distances.var(axis=0))
        return cls(rows, q, np.maximum(scaled, LEAST_SHARE * distances.min(axis=0)))

    def is_contested_by(self, point: np.ndarray) -> bool:
        return disagree(*self.rows.distances(np.stack([point, self.q.mean])))

    def is_outvoted_by(self, other: "Explanation") -> bool:
        """Say whether the two differ only in a part, such as a level, where this keeps few rows.

        The rows that both keep then cannot tell them apart, and the majority has to decide.
        """
        here, there = self.distances < NEAR, other.distances < NEAR
        if not 0 < 2 * np.sum(here & ~there) <= np.sum(there & ~here):
            return False
        own, others = self.rows.logps(np.stack([self.q.mean, other.q.mean]))[:, here & there]
        return bool(np.sum(own - others) < INDIFFERENCE)

    def taken_in(self, mean: np.ndarray) -> np.ndarray:
        """Say which of the outliers have drawn another fit, with this mean, away to themselves."""
        is_apart = (np.abs(mean - self.q.mean) > APART * self.q.sd).any()
        return is_apart & _taken_in(self.distances, self.rows.distances(mean[None])[0])


def _taken_in(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    # Under heavy tails, a milder loss takes in a few more rows, but does not halve their distance.
    return (before > NEAR) & (after < np.minimum(before / 2, PULLING))


def disagree(one: np.ndarray, other: np.ndarray) -> bool:
    """Say whether two fits, with these distances, disagree about some outlier."""
    return bool(_taken_in(one, other).any() or _taken_in(other, one).any())


def explain(fitter: Fitter, rows: Rows, q: Gaussian, centre: np.ndarray) -> Explanation:
    """From ``q``, fit the log loss to the rows near ``centre``, until they stay the same."""
    kept = rows.distances(centre[None])[0] < NEAR
    for _ in range(ROUNDS):
        target, fitted = rows.counting(kept), kept
        optimum = finish(fitter.settle(target, q, steps=FEW_STEPS))
        q = optimum.q
        found = Explanation.of(rows, q, draws := fitter.draws(q))
        if np.array_equal(kept := found.distances < NEAR, fitted):
            break
    if not rows.are_majorities(fitted[None])[0]:
        return found
    # The rows just beyond the cut may as well be the model's own tail.
    tail, centres = ~fitted & (found.distances < PULLING), np.stack([q.mean] * 2)
    options = strays.log_probabilities(rows, centres, np.stack([fitted, fitted | tail]))
    left_out = max(options[0], options[1] + rows.logps(centres[:1])[0, tail].sum())
    surplus = (rows.logps(draws) - rows.ceilings).clip(0).mean(axis=0)
    evidence = left_out - fitter.value(target, q) - surplus[fitted].sum()
    return replace(found, evidence=evidence if np.isfinite(evidence) else -np.inf)
