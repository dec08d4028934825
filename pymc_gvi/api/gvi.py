"""GVI as a PyMC ``Inference``."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor
from numpy.typing import ArrayLike
from pymc.util import RandomState
from pymc.variational.inference import Inference
from pymc.variational.opvi import Approximation
from rich.theme import Theme

from pymc_gvi.api.approximation import GVIApproximation
from pymc_gvi.api.opvi import GVIOperator, read_fit, write_fit
from pymc_gvi.api.preparation import prepare
from pymc_gvi.errors import GVIError, check_count, quoted
from pymc_gvi.families import Family
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.judge.verdicts import judge_unfinished
from pymc_gvi.inference.objective.partitioned import Partitioned
from pymc_gvi.inference.plan import Plan, before_pymc, make_plan, solve
from pymc_gvi.inference.request import (
    DEFAULT_DIVERGENCE,
    DEFAULT_LOSS,
    DivergenceChoice,
    Labels,
    LossChoice,
)
from pymc_gvi.inference.run import Run
from pymc_gvi.inference.runtime import finish, fit_settings, stoppable
from pymc_gvi.verdict import Finding, warn_of_each

Callback = Callable[[Approximation, np.ndarray, int], None]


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
        ``"auto"``, ``"meanfield"``, ``"fullrank"``, ``"lowrank"``, ``"conditional"``,
        ``"sparse"``, a :class:`~pymc_gvi.families.Family`, or an ``Approximation`` to go on from.
        One that GVI fitted also supplies the choices that are not given.
        ``"auto"`` picks from the graph and the size, and takes a small full-rank fit that proves
        far from Gaussian on into the conditional family.
    gradient
        ``"reparameterization"``, ``"score"``, or ``"auto"``, which takes the score gradient only
        where there is no other.
    potentials
        ``"prior"`` or ``"data"`` for each Potential. Not needed under the log loss with KL.
    starts
        How many starts to try. ``"auto"`` tries up to 48, or under a robust loss up to 32 sets
        of rows, as the model's cost allows.
    start
        Values that override the model's initial point. Under a robust loss, the fit stays at the
        optimum nearest to them.
    backend
        ``"numpy"`` interprets the model; ``"numba"``, ``"c"`` and ``"jax"`` compile it. ``"auto"``
        compiles what would loop in Python, such as a ``scan``, and long chains if JAX is installed.
    solver
        ``"deterministic"`` minimises on fixed draws. ``"stochastic"`` runs Adam on fresh ones,
        and on minibatches for a network. ``"auto"`` takes it only for a network, a sparse GP or
        the score gradient. :attr:`plan` says what was chosen.
    model
        By default, the model in context. A ``bambi.Model`` gives draws as its own ``fit`` does,
        and a :class:`Partitioned` is fitted on Dask.
    random_seed
        The same seed gives the same fit.
    sample_weight
        How many times each row counts, or a dict of that by observed variable. For survey weights,
        draw with ``calibrate=True``.
    """

    hist: np.ndarray
    objective: Any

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
        solver: Literal["auto", "deterministic", "stochastic"] = "auto",
        model: pm.Model | Partitioned | None = None,
        random_seed: RandomState = None,
        sample_weight: ArrayLike | Mapping[str, ArrayLike] | None = None,
    ) -> None:
        choices: dict[str, Any] = {"loss": loss, "divergence": divergence, "family": family}
        choices |= {"gradient": gradient, "potentials": potentials, "starts": starts}
        choices |= {"start": start, "backend": backend, "solver": solver}
        first = prepare(model, sample_weight=sample_weight, **choices)
        self._plan = make_plan(first)
        self._run = Run(first, self._plan.stages, random_seed)
        self._callbacks: Sequence[Callback] | None = None
        self._adopt(self._run.fit)

    @property
    def plan(self) -> Plan:
        """The family, the solver and the stages that :meth:`fit` will run, with the reasons."""
        return self._plan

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
        if kwargs.get("more_replacements"):
            raise GVIError(
                "more_replacements cannot be honoured, since GVI reads the data when it is made. "
                "Call pm.set_data first, or write pm.Minibatch into the model."
            )
        self._run.fit.problem.describe()
        if kwargs.get("obj_optimizer") is not None:
            if progressbar_theme is not None:
                kwargs["progressbar_theme"] = progressbar_theme
            self._fit_in_pymc(10_000 if n is None else n, score, callbacks, progressbar, kwargs)
            return self._report()

        # pm.fit may pass backend and include_transformed though the user gave neither.
        self.approx.groups[0].include_transformed = kwargs.pop("include_transformed", False)
        ignored = [name for name, value in kwargs.items() if value is not None]
        if ignored or score is False:
            raise GVIError(
                f"The default solver has no use for {quoted(ignored or ['score'])}. Omit that, "
                "or pass obj_optimizer= to run PyMC's own loop. The backend is an argument of GVI."
            )
        self._callbacks = list(callbacks or ())
        self._run.restart(read_fit(self.approx))
        self._advance(n, progressbar, progressbar_theme)
        return self._report()

    def refine(
        self, n: int, progressbar: bool = True, progressbar_theme: Theme | None = None
    ) -> None:
        """Go on with the last fit's solver and callbacks, for at most ``n`` more steps."""
        if self._callbacks is None:
            theme = {} if progressbar_theme is None else {"progressbar_theme": progressbar_theme}
            super().refine(n, progressbar, **theme)
            self._judge_pymc()
        else:
            if not self._run.is_paused:
                self._run.restart(read_fit(self.approx))
            self._advance(n, progressbar, progressbar_theme)
        self._report()

    def _adopt(self, fit: Fit) -> None:
        """Have ``approx`` hold this fit. In another family, it has to be a new object."""
        if hasattr(self, "objective") and self.approx.family is fit.problem.family:
            write_fit(self.approx, fit)
        else:
            super().__init__(GVIOperator, GVIApproximation(fit, self._run.seed), None)
        self.hist = self.approx.hist

    def _advance(self, n: int | None, progressbar: bool, theme: Theme | None) -> None:
        approx, first = self.approx, read_fit(self.approx)

        def watch(fit: Fit) -> None:
            if not self._callbacks:
                return
            if fit.problem.family is not approx.family:
                # A callback may hold the parameters of the first family, so they follow along.
                nearest = fit.gaussian(approx.family)
                fit = fit.but(problem=first.problem, point=nearest)
            write_fit(approx, fit)
            for callback in self._callbacks:
                callback(approx, approx.hist[len(first.history) :], len(approx.hist))

        with stoppable():
            fit = self._run.advance(n, progressbar, theme, watch)
        self._adopt(fit)

    def _fit_in_pymc(
        self, n: int, score: bool | None, callbacks: Any, progressbar: bool, options: dict[str, Any]
    ) -> None:
        fit, self._callbacks = read_fit(self.approx), None
        if stages := before_pymc(fit):
            with fit_settings():
                weighed = finish(solve(stages, fit, self._run.rng))
            write_fit(self.approx, weighed.but(history=fit.history))
        if options.get("backend") is None and not {"fn_kwargs", "compile_kwargs"} & set(options):
            # The objective is one NumPy function, so there is nothing worth compiling.
            options["compile_kwargs"] = {"mode": pytensor.Mode("py", "fast_compile")}
        super().fit(n, score, callbacks, progressbar, **options)
        self._judge_pymc()

    @fit_settings()
    def _judge_pymc(self) -> None:
        reason = Finding(
            "unfinished",
            "PyMC's optimiser stopped short of the optimum.",
            "Call refine(), or leave out obj_optimizer.",
        )
        fit = read_fit(self.approx).but(is_located=True, history=tuple(self.hist))
        self._adopt(judge_unfinished(fit, self._run.rng, reason))

    def _report(self) -> GVIApproximation:
        warn_of_each(read_fit(self.approx).verdict.findings, stacklevel=3)
        return self.approx
