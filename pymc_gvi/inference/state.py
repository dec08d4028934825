"""What a fit knows so far."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_gvi.families.base import Form, Params
from pymc_gvi.inference.problem import Problem
from pymc_gvi.inference.target import Target
from pymc_gvi.solvers.gaussian import Gaussian


class State:
    """The parameters and weights of a fit, and the solver's notes for the verdict."""

    _params: Params | Callable[[], Params]

    def __init__(self, params: Params, target: Target, is_fitted: bool = False) -> None:
        self.params, self.target, self.is_fitted = params, target, is_fitted
        #: The log-loss fit, to tell a collapse by.
        self.plain: Gaussian | None = None
        #: The optimum that was chosen, and another that is nearly as good.
        self.rival: tuple[Gaussian, Gaussian] | None = None
        self.reset()

    def reset(self) -> None:
        #: Whether the solver met its stopping rule.
        self.is_done = False
        #: For each coordinate, how many sds the fit may be off through its fixed draws.
        self.error = np.zeros(0)
        #: The observed variables whose weight or anchor kept moving.
        self.unsettled: list[str] = []

    @property
    def params(self) -> Params:
        if callable(self._params):
            self._params = self._params()
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        self._params = params

    def set_gaussian(self, form: Form, q: Gaussian) -> None:
        """Move to the member of the family nearest to ``q``, which is found only if it is read."""
        self._params = lambda: form.from_gaussian(q)

    @property
    def is_adaptive(self) -> bool:
        """Whether the objective itself depends on the fit."""
        return bool(self.target.automatic) or self.target.data.anchored

    def refresh(self, problem: Problem, noise: np.ndarray) -> float:
        """Bring the anchor and the automatic weights up to date. Return the weights' change."""
        draws, data = problem.family.draw(self.params, noise), self.target.data
        if data.anchored:
            anchor = self.target.complete(draws.mean(axis=0)[None])[0]
            self.target = replace(self.target, data=data.rebuilt(data.losses, anchor))
        self.target, changes = self.target.calibrated(draws)
        return max(changes.values(), default=0.0)
