"""The result of fitting, as far as it has got."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from pymc_gvi.errors import GVIError
from pymc_gvi.families.base import BoundFamily, Params
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.objective import Objective
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.inference.request import Request
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.verdict import Finding, Verdict

UNFITTED = Verdict(
    (Finding("unfinished", "The approximation has not been fitted.", "Call fit() first."),)
)


class Reference(Protocol):
    """An explanation of the data that a robust fit is held against."""

    def against(self, graph: ModelGraph, mean: np.ndarray) -> Iterable[Finding]:
        """Return what is found of draws that have this mean."""


@dataclass(frozen=True, eq=False)
class Draws:
    """Full flat draws, one chain after the other, with what was found in making them.

    Only chains have ``stats``. ``calibrated`` holds the same draws with the sandwich spread.
    """

    thetas: np.ndarray
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    calibrated: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Fit:
    """A member of the family, the weights that it was fitted under, and what is known of it.

    Attributes
    ----------
    point
        The family's parameters, or a Gaussian that stands for the member nearest to it.
    is_warm
        Whether the point comes from an earlier fit, so that the search begins there.
    is_located
        Whether the search for an optimum is over, so that further fitting goes on from here.
    is_optimal
        Whether the solver met its stopping rule.
    is_sketch
        Whether q is still the rough Gaussian that the search ended at.
    error
        For each coordinate, how many sds the fit may be off through the solver's random draws.
    unsettled
        The observed variables whose automatic weight or anchor has not come to rest.
    log_loss_fit
        The Gaussian that was fitted under the log loss, to tell a collapse by.
    modes
        A Gaussian at each mode that holds mass, the fit's own first, if there are several.
    notes
        What the search has to say of the modes.
    references
        The explanations of the data that the robust losses are held against.
    history
        The objective after each step.
    """

    problem: Problem
    point: Params | Gaussian
    target: Target
    is_warm: bool = False
    is_located: bool = False
    is_optimal: bool = False
    is_sketch: bool = False
    error: np.ndarray = field(default_factory=lambda: np.zeros(0))
    unsettled: tuple[str, ...] = ()
    log_loss_fit: Gaussian | None = None
    modes: tuple[Gaussian, ...] = ()
    notes: tuple[Finding, ...] = ()
    references: tuple[Reference, ...] = ()
    history: tuple[float, ...] = ()
    verdict: Verdict = UNFITTED
    draws: Draws | None = None

    @classmethod
    def first(cls, problem: Problem) -> "Fit":
        """Return a narrow Gaussian at the model's initial point."""
        mean = problem.graph.origin
        return cls(problem, Gaussian.independent(problem.family.pilot, mean, 0.1), problem.target)

    def leading_to(self, problem: Problem) -> "Fit":
        """Begin a fit of another problem, with the same variables, where this one ended."""
        ours, theirs = self.problem.family, problem.family
        is_same = type(ours) is type(theirs) and all(
            np.array_equal(getattr(ours, x.name), getattr(theirs, x.name)) for x in fields(ours)
        )
        point = self.params if is_same else self.gaussian(theirs)
        return Fit(problem, point, problem.target, is_warm=True)

    def gaussian(self, family: BoundFamily | None = None) -> Gaussian:
        """Return the start that is nearest to q, for its own family or another."""
        if isinstance(self.point, Gaussian) and family is None:
            return self.point
        pattern = (family or self.problem.family).pilot
        return Gaussian.of(pattern, *self.problem.q.moments(self.params))

    def asking(self, **changes: Any) -> "Fit":
        """Return the fit with other draws requested of it."""
        return self.but(problem=replace(self.problem, request=self.request.but(**changes)))

    def __deepcopy__(self, memo: dict) -> "Fit":
        return self  # It never changes, and copied graphs would lose track of their inputs.

    @cached_property
    def params(self) -> Params:
        is_gaussian = isinstance(self.point, Gaussian)
        return self.problem.family.from_gaussian(self.point) if is_gaussian else self.point  # type: ignore[arg-type, return-value]

    @property
    def graph(self) -> ModelGraph:
        return self.problem.graph

    @property
    def request(self) -> Request:
        return self.problem.request

    @property
    def weights(self) -> Mapping[str, float]:
        return self.target.weights

    @property
    def objective(self) -> Objective:
        return self.problem.objective(self.target)

    @property
    def cost(self) -> int:
        """The number of elements computed for one draw, in the model and in the family."""
        return self.target.cost + self.problem.family.cost

    @property
    def is_adaptive(self) -> bool:
        """Whether the objective itself depends on the fit."""
        return bool(self.target.automatic) or self.target.is_anchored

    @property
    def data(self) -> Mapping[str, Scored]:
        """The rows of the data, for work that needs them in memory."""
        if self.problem.partitions:
            raise GVIError(
                "This goes through the rows one by one, and those of a partitioned fit are not in "
                "memory. Use a model of a subsample."
            )
        return self.target.data

    @property
    def verdict_on_draws(self) -> Verdict:
        """The verdict without the faults that chains or calibrating have mended."""
        assert self.draws is not None
        mended = self.verdict.about("q") if "corrected" in self.draws.attributes else ()
        mended += () if self.draws.calibrated is None else self.verdict.about("spread")
        return self.verdict.revised(self.draws.findings, mended)

    def draw(self, noise: np.ndarray) -> np.ndarray:
        """Map rows of noise to unconstrained draws from q."""
        return self.problem.q.draw(self.params, noise)

    def noise(self, rng: np.random.Generator, count: int = 0) -> np.ndarray:
        """Return at least this many rows of q's noise, with exact moments."""
        return self.problem.family.noise.noise(rng, count)

    @property
    def centre(self) -> np.ndarray:
        """The full draw that has no noise, as one row."""
        return self.target.complete(self.draw(np.zeros((1, len(self.problem.family.noise.order)))))

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent, unconstrained draws from q."""
        width = len(self.problem.family.noise.order)
        thetas, batch = np.empty((count, self.problem.family.size)), 2**20 // (width + 1) + 1
        for part in np.split(thetas, range(batch, count, batch)):
            part[:] = self.draw(rng.standard_normal((len(part), width)))
        return thetas

    def but(self, **changes: Any) -> "Fit":
        """Return a copy with some fields changed."""
        return replace(self, **changes)

    def judged(self, **changes: Any) -> "Fit":
        """Return a copy with some fields of the verdict changed."""
        return self.but(verdict=replace(self.verdict, **changes))

    def finding(self, new: Iterable[Finding], old: Iterable[Finding] = ()) -> "Fit":
        """Return a copy whose verdict has ``new`` findings in the place of ``old`` ones."""
        return self.but(verdict=self.verdict.revised(new, old))

    def with_modes(self, modes: tuple[Gaussian, ...]) -> "Fit":
        """Keep some of the modes. With one or none, nothing is left to warn of."""
        said = [x for x in self.verdict.findings if x.kind == "modes"]
        return self.but(modes=modes) if modes[1:] else self.but(modes=()).finding((), said)

    def stepped(self, point: Params | Gaussian, value: float) -> "Fit":
        """Return the fit after a step that reached this value of the objective."""
        return self.but(point=point, history=(*self.history, value * self.target.temperature))

    def reweighted(self, noise: np.ndarray) -> tuple["Fit", float]:
        """Bring the anchor and the automatic weights up to date, and say how far those moved."""
        target, change = self.target.adapted(self.draw(noise))
        return self.but(point=self.params, target=target), change


#: A stage at work. It yields the fit after each step, or None for work that leaves q as it is.
Steps = Generator[Fit | None, None, Fit]
