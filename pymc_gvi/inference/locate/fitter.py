"""What takes one start to its optimum."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_gvi.inference.objective.fence import Fence
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: The most steps from one start, and the steps that are spent on what is only a start for more.
MAX_STEPS, FEW_STEPS = 80, 20
#: A fit that moves by fewer sds than this is at rest. Until then its loss is anchored anew, at most
#: this many times.
AT_REST, MAX_ANCHORS = 0.3, 12


@dataclass(frozen=True)
class Optimum:
    """Where one start ended, with the weights that it ended under."""

    target: Target
    q: Gaussian
    value: float
    settled: bool

    def distance(self, q: Gaussian) -> np.ndarray:
        """Return how far each mean lies from that of ``q``, in the wider of their two sds."""
        return np.abs(q.mean - self.q.mean) / np.maximum(q.sd, self.q.sd)


class Step(NamedTuple):
    """Where a fitter has got to."""

    target: Target
    q: Gaussian
    value: float


Descent = Generator[Step, None, Optimum]


class Fitter(ABC):
    """It works by Newton's method on a Gaussian, or by Laplace's on a series or a map."""

    problem: Problem

    @abstractmethod
    def draws(self, q: Gaussian) -> np.ndarray: ...

    @abstractmethod
    def value(self, target: Target, q: Gaussian) -> float:
        """Return minus the log evidence, as nearly as ``q`` gives it."""

    @abstractmethod
    def settle(
        self, target: Target, q: Gaussian, known: Sequence[Optimum] = (), steps: int = MAX_STEPS
    ) -> Descent:
        """Alternate steps with new weights, until both rest or reach a known optimum."""

    @abstractmethod
    def first(self, target: Target, warm: Gaussian | None, steps: int) -> Descent:
        """Fit from the model's start, or from an earlier fit."""

    def moved(self, q: Gaussian, theta: np.ndarray) -> Gaussian:
        """Return a start at ``theta``, with the spread of ``q``."""
        return Gaussian(q.pattern, theta, q.core, q.cross, q.blocks)

    def fence(self, target: Target, q: Gaussian, normal: np.ndarray) -> Fence | None:
        """Return a fence that keeps chains from moving along ``normal``, if they might."""
        return None

    def finite(self, target: Target, q: Gaussian) -> Gaussian:
        """Return a start like ``q`` at which the loss is finite."""
        return q

    def anchored(self, target: Target, q: Gaussian, known: Sequence[Optimum] = ()) -> Descent:
        """Settle, and again each time that the fit has left the anchor of its loss behind."""
        for _ in range(MAX_ANCHORS):
            target = target.anchored_at(q.mean, q.sd)
            optimum = yield from self.settle(target, self.finite(target, q), known)
            if not target.is_anchored or optimum.distance(q).max(initial=0) < AT_REST:
                return optimum
            target, q = optimum.target, optimum.q
        return replace(optimum, settled=False)
