"""Carry out a plan, with a cap on its steps, a progress bar and a way to stop it."""

from collections.abc import Callable, Sequence

import numpy as np
from pymc.util import RandomState
from rich.theme import Theme

from pymc_gvi.compat import as_generator
from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.judge.verdicts import judge_unfinished
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.plan import Stage, before_draws, solve, solving
from pymc_gvi.inference.progress import progress_bar
from pymc_gvi.inference.runtime import fit_settings, stops, why_stopped
from pymc_gvi.verdict import Finding, Verdict

STOPPED = Finding("unfinished", "A callback stopped the fit before it converged.")


class Run:
    """A plan and how far it has got. It is the only thing in a fit that changes."""

    def __init__(self, fit: Fit, stages: Sequence[Stage], random_seed: RandomState) -> None:
        self.fit, self.stages, self.rng = fit, stages, as_generator(random_seed).spawn(1)[0]
        #: Seeds the draws from the result, unless they are given a seed of their own.
        self.seed = int(self.rng.integers(2**30))
        self._steps: Steps | None = None

    def advance(
        self,
        n: int | None = None,
        progressbar: bool = False,
        theme: Theme | None = None,
        watch: Callable[[Fit], None] = lambda fit: None,
    ) -> Fit:
        """Go on to the end of the plan, or for ``n`` steps.

        ``watch`` sees the fit after each step, and may raise ``StopIteration`` to pause.
        """
        with fit_settings(), progress_bar("Fitting", progressbar, theme) as show:
            steps = self._steps or solve(self.stages, self.fit, self.rng)
            self._steps = None
            try:
                last = np.inf if n is None else len(self.fit.history) + n
                while len(self.fit.history) < last:
                    before = len(self.fit.history)
                    if not self._step(steps):
                        return self.fit
                    if len(self.fit.history) == before:
                        show("checking")
                    else:
                        show(f"objective {self.fit.history[-1]:,.6g}")
                        watch(self.fit)
            except StopIteration:
                self._steps = steps
                self.fit = judge_unfinished(self.fit, self.rng, STOPPED)
                return self.fit
            except stops() as stop:
                kind, cause = why_stopped(stop)
                message = f"The fit was {cause} before it converged."
                reason = Finding(kind, message, "Pass it as family= to go on.")
            else:
                self._steps = steps
                capped = f"The fit reached its cap of {len(self.fit.history)} steps."
                reason = Finding("unfinished", capped, "Raise n, or call refine().")
        self.fit = self.fit.but(verdict=Verdict((reason,)))
        return self.fit

    def restart(self, fit: Fit) -> None:
        """Have the next :meth:`advance` run the plan afresh, from ``fit``."""
        self.fit, self._steps = fit, None

    @property
    def is_paused(self) -> bool:
        return self._steps is not None

    def _step(self, steps: Steps) -> bool:
        """Take a step, and say whether there was one left."""
        try:
            self.fit = next(steps) or self.fit
        except StopIteration as end:
            self.fit = end.value
            return False
        return True


def refit(
    fit: Fit, problem: Problem, seed: int, is_checked: bool = False, progressbar: bool = False
) -> Fit:
    """Fit a changed problem afresh, but starting warm. It does not warn."""
    start = fit.leading_to(problem)
    stages = before_draws(start) if is_checked else solving(start)
    return Run(start, stages, seed).advance(progressbar=progressbar)


def solved(fit: Fit, random_seed: RandomState, progressbar: bool = False) -> Fit:
    """Find q, with no check by chains. It does not warn."""
    return Run(fit, solving(fit), random_seed).advance(progressbar=progressbar)
