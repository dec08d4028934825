"""GVI as a PyMC ``Inference``."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from itertools import count, islice
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor
from pymc.util import RandomState, get_random_generator
from pymc.variational.approximations import FullRank, MeanField
from pymc.variational.inference import Inference
from pymc.variational.opvi import Approximation
from rich.theme import Theme

from pymc_gvi.divergences import KL
from pymc_gvi.errors import ConvergenceWarning, GVIError, check_count, quoted
from pymc_gvi.families import Family
from pymc_gvi.inference import fitting
from pymc_gvi.inference.approximation import GVIApproximation
from pymc_gvi.inference.choices import DivergenceChoice, Labels, LossChoice, options_of
from pymc_gvi.inference.opvi import GVIOperator, gaussian_of
from pymc_gvi.inference.partitioned import Partitioned, read_model
from pymc_gvi.inference.problem import Problem, log
from pymc_gvi.inference.progress import progress_bar
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.inference.state import State
from pymc_gvi.inference.verdict import judge, outgrows_gaussian
from pymc_gvi.losses import LogLoss
from pymc_gvi.solvers.gaussian import Gaussian

Callback = Callable[[Approximation, np.ndarray, int], None]

# Compared by identity, to tell a choice that was left out from one that was made.
DEFAULT_LOSS, DEFAULT_DIVERGENCE = LogLoss(), KL()


class GVI(Inference):
    r"""Generalized Variational Inference (Knoblauch, Jewson and Damoulas, 2022).

    .. math:: q^* = \arg\min_{q \in \text{family}}\;
        E_q\Big[w \sum_i \text{loss}(\theta, y_i)\Big] + \text{divergence}(q \,\|\, \text{prior})

    Parameters
    ----------
    loss
        One loss for all the observed variables, or a dict by name. Those left out of a dict keep
        the log loss.
    divergence
        One divergence, or a dict whose keys are names or tuples of names. ``KL`` by itself covers
        the whole prior. Any other by itself covers the top-level variables, and group effects
        keep KL, as do variables left out of a dict.
    family
        ``"auto"``, ``"meanfield"``, ``"fullrank"``, ``"lowrank"``, ``"conditional"``, an object
        from :mod:`pymc_gvi.families`, or an ``Approximation`` to go on from. One that GVI fitted
        also supplies the loss, divergence and Potentials that are not given. ``"auto"`` picks from
        the graph and the size, and takes a small full-rank fit that proves far from Gaussian on
        into the conditional family.
    gradient
        ``"reparameterization"``, ``"score"``, or ``"auto"``, which takes the score gradient only
        where there is no other.
    potentials
        ``"prior"`` or ``"data"`` for each Potential. Not needed under the log loss with KL.
    starts
        How many starts to try. ``"auto"`` tries up to seven, as the model's cost allows.
    start
        Values that override the model's initial point.
    backend
        ``"numpy"`` interprets the model; ``"numba"``, ``"c"`` and ``"jax"`` compile it. ``"auto"``
        compiles only what would loop in Python, such as a ``scan``.
    model
        By default, the model in context. A :class:`Partitioned` is fitted on Dask.
    random_seed
        The same seed gives the same fit.
    """

    hist: np.ndarray
    objective: Any
    _may_upgrade = _searches_again = False

    def __init__(
        self,
        loss: LossChoice = DEFAULT_LOSS,
        divergence: DivergenceChoice = DEFAULT_DIVERGENCE,
        family: str | Family | Approximation = "auto",
        *,
        gradient: Literal["auto", "reparameterization", "score"] = "auto",
        potentials: Labels | None = None,
        starts: int | Literal["auto"] = "auto",
        start: Mapping[str, Any] | None = None,
        backend: Literal["auto", "numpy", "numba", "c", "jax"] = "auto",
        model: pm.Model | Partitioned | None = None,
        random_seed: RandomState = None,
    ) -> None:
        if starts != "auto":
            check_count("starts, unless 'auto',", starts)
        previous = family if isinstance(family, Approximation) else None
        if previous is not None:
            if start is not None or starts not in ("auto", 1):
                raise GVIError(
                    "An Approximation passed as family is the one start. Omit start and starts."
                )
            model = model or pm.Model.get_context(error_if_none=False) or _model_of(previous)
            family = {MeanField: "meanfield", FullRank: "fullrank"}.get(type(previous), "auto")
        if isinstance(previous, GVIApproximation):
            before = previous._problem
            family = options_of(before.form, before.graph.layout)
            loss = before.loss if loss is DEFAULT_LOSS else loss
            divergence = before.divergence if divergence is DEFAULT_DIVERGENCE else divergence
            potentials = before.potentials if potentials is None else potentials

        with fit_settings():
            graph, partitions = read_model(model, start)
            problem = Problem(
                graph, loss, divergence, family, gradient, potentials, backend, partitions
            )
        if starts not in ("auto", 1) and (problem.without_gradient or problem.structure.is_network):
            raise GVIError(
                "A network, or a loss with no gradient, is fitted from one start. Omit starts, "
                "and compare fits from several seeds or values of start."
            )
        self._begin(problem, previous, None if starts == "auto" else int(starts), random_seed)
        self._may_upgrade = previous is None and isinstance(family, str) and family == "auto"

    @classmethod
    def _continuing(
        cls,
        problem: Problem,
        previous: GVIApproximation,
        starts: int | None,
        searches_again: bool,
        random_seed: RandomState,
    ) -> "GVI":
        """Go on from ``previous`` on a problem that is already built."""
        inference = cls.__new__(cls)
        inference._begin(problem, previous, starts, random_seed)
        inference._searches_again = searches_again
        return inference

    def _begin(
        self,
        problem: Problem,
        previous: Approximation | None,
        starts: int | None,
        random_seed: RandomState,
    ) -> None:
        self._starts = starts
        self._rng = get_random_generator(random_seed, copy=False).spawn(1)[0]
        self._fit = State(problem.initial_params(), problem.target())
        self._guess: Gaussian | None = None
        if isinstance(previous, GVIApproximation) and previous._suits(problem):
            previous._collect()
            self._fit.params, self._fit.is_fitted = (
                previous._state.params,
                previous._state.is_fitted,
            )
        elif previous is not None:
            self._guess = gaussian_of(previous, problem)
            self._fit.params = problem.form.from_gaussian(self._guess)
        self._steps: Iterator[float] | None = None
        self._callbacks: Sequence[Callback] | None = None
        self._adopt(problem, self._fit)

    def _adopt(self, problem: Problem, state: State) -> None:
        self._problem, self._fit = problem, state
        approx = GVIApproximation(problem, state, int(self._rng.integers(2**30)))
        super().__init__(GVIOperator, approx, None)

    def fit(
        self,
        n: int | None = None,
        score: bool | None = None,
        callbacks: Sequence[Callback] | None = None,
        progressbar: bool = True,
        progressbar_theme: Theme | None = None,
        **kwargs: Any,
    ) -> GVIApproximation:
        """Fit, and return the approximation.

        Parameters
        ----------
        n
            With the default solver, a cap on the steps; it stops by itself once it has converged.
            With ``obj_optimizer``, the exact number of steps, 10,000 by default.
        callbacks
            Each is called as ``callback(approx, losses, step)``, and may raise ``StopIteration``.
        **kwargs
            ``obj_optimizer`` runs PyMC's own loop, which takes PyMC's other options too.

        Warns
        -----
        ConvergenceWarning
            If the fit should not be trusted. It is still returned.
        """
        if n is not None and n != 0:
            check_count("n", n)
        self._problem.describe()
        if kwargs.get("obj_optimizer") is not None:
            if progressbar_theme is not None:
                kwargs["progressbar_theme"] = progressbar_theme
            self._fit_in_pymc(10_000 if n is None else n, score, callbacks, progressbar, kwargs)
            return self._report()

        # PyMC 6's pm.fit always passes backend and include_transformed.
        self.approx.groups[0].include_transformed = kwargs.pop("include_transformed", False)
        ignored = [name for name, value in kwargs.items() if value is not None]
        if ignored or score is False:
            raise GVIError(
                f"The default solver has no use for {quoted(ignored or ['score'])}. Omit that, "
                "or pass obj_optimizer= to run PyMC's own loop. The backend is an argument of GVI."
            )
        self._callbacks, self._steps = list(callbacks or ()), None
        self._run(n, progressbar, progressbar_theme)
        return self._report()

    def refine(
        self, n: int, progressbar: bool = True, progressbar_theme: Theme | None = None
    ) -> None:
        """Go on with the last fit's solver and callbacks, for at most ``n`` more steps."""
        if self._callbacks is not None:
            self._run(n, progressbar, progressbar_theme)
        else:
            theme = {} if progressbar_theme is None else {"progressbar_theme": progressbar_theme}
            super().refine(n, progressbar, **theme)
            self._judge_pymc()
        self._report()

    def _run(self, n: int | None, progressbar: bool, theme: Theme | None) -> None:
        with fit_settings(), progress_bar(progressbar, theme) as advance:
            before = len(self.hist)
            self._iterate(n, advance)
            # A callback may hold the parameters of the first family.
            may_upgrade = self._may_upgrade and not self._callbacks
            if may_upgrade and outgrows_gaussian(self._problem, self.approx._verdict):
                self._upgrade(n and n - len(self.hist) + before, advance)

    def _iterate(self, n: int | None, advance: Callable[[float], None]) -> bool:
        """Take steps, judge the fit, and say whether it was cut short."""
        approx, state = self.approx, self._fit
        if self._steps is None:
            approx._collect()
            self._steps = fitting.solve(
                self._problem,
                state,
                self._starts,
                self._rng,
                self._guess,
                searches_again=self._searches_again,
            )
        history: list[float] = []
        stopped = None
        try:
            for step, value in zip(count(len(self.hist) + 1), islice(self._steps, n), strict=False):
                history.append(value * self._problem.temperature)
                advance(history[-1])
                if self._callbacks:
                    approx._publish()
                for callback in self._callbacks or ():
                    callback(approx, np.array(history), step)
            if len(history) == n:
                stopped = (
                    f"The fit reached its cap of {len(self.hist) + len(history)} steps. Raise n, "
                    "or call refine()."
                )
            else:
                self._steps = None
        except StopIteration:
            stopped = self._unless_near("A callback stopped the fit before it converged.")
        except KeyboardInterrupt:
            self._steps = None
            stopped = "The fit was interrupted before it converged. Pass it as family= to go on."
        self.hist = np.concatenate([self.hist, history])
        approx._publish()
        self._judge(stopped)
        return stopped is not None

    def _upgrade(self, n: int | None, advance: Callable[[float], None]) -> None:
        """Go on from the Gaussian in the conditional family, and go back if that fares worse."""
        gaussian, hist, self._may_upgrade = self.objective, self.hist, False
        problem, state = self._problem.in_family("conditional"), copy(self._fit)
        state.params = problem.form.from_gaussian(gaussian_of(self.approx, problem))
        self._adopt(problem, state)
        self.hist = hist
        is_stopped = self._iterate(n, advance)
        if gaussian.approx.converged and not self.approx.converged and not is_stopped:
            self.objective, self.hist = gaussian, hist
            self._problem, self._fit = self.approx._problem, self.approx._state
        else:
            log.info("A Gaussian fell short, so the fit went on in the conditional family.")

    def _fit_in_pymc(
        self, n: int, score: bool | None, callbacks: Any, progressbar: bool, options: dict[str, Any]
    ) -> None:
        state, self._callbacks = self._fit, None
        self.approx._collect()
        if state.is_adaptive:
            with fit_settings():
                for _ in fitting.solve(
                    self._problem, state, self._starts, self._rng, self._guess, weights_only=True
                ):
                    pass
            self.approx._publish()
        if options.get("backend") is None and not {"fn_kwargs", "compile_kwargs"} & set(options):
            # The objective is one NumPy function, so there is nothing worth compiling.
            options["compile_kwargs"] = {"mode": pytensor.Mode("py", "fast_compile")}
        super().fit(n, score, callbacks, progressbar, **options)
        self._judge_pymc()

    def _judge_pymc(self) -> None:
        self.approx._collect()
        self._fit.is_fitted = True
        reason = (
            "PyMC's optimiser stopped short of the optimum. Call refine(), or leave out "
            "obj_optimizer."
        )
        with fit_settings():
            self._judge(self._unless_near(reason))

    def _unless_near(self, reason: str) -> str | None:
        """Judge a fit that the default solver did not finish by its gradient."""
        self._fit.error = np.zeros(0)
        self._fit.is_done = fitting.distance_left(self._problem, self._fit, self._rng) < 0.5
        return None if self._fit.is_done else reason

    def _judge(self, stopped: str | None) -> None:
        self.approx.hist = self.hist
        self.approx._verdict = judge(self._problem, self._fit, self._rng, stopped)

    def _report(self) -> GVIApproximation:
        for message in self.approx.warnings:
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self.approx


def _model_of(approx: Approximation) -> pm.Model | Partitioned:
    return (isinstance(approx, GVIApproximation) and approx._problem.partitions) or approx.model
