"""Fit a model at several values of one setting."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pymc.util import RandomState

from pymc_gvi.api.drawing import check_request, draw
from pymc_gvi.api.preparation import Choices, prepare
from pymc_gvi.api.storage.record import findings_of
from pymc_gvi.compat import ArviZData
from pymc_gvi.divergences import KL, Renyi
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inference.draw.request import Checks, Request
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.choices import check_kinds
from pymc_gvi.inputs import Columns, as_matrix
from pymc_gvi.losses import BetaLoss, GammaLoss, LogLoss
from pymc_gvi.workflow.draws import Names
from pymc_gvi.workflow.parallel import check_client, run_each, shared_seed, warn_of
from pymc_gvi.workflow.refits import refit

#: For each setting: the argument that holds it, its field there, and that argument's default.
SETTINGS: dict[str, tuple[str, str, Any]] = {
    "beta": ("loss", "beta", BetaLoss(1.5)),
    "gamma": ("loss", "gamma", GammaLoss(1.5)),
    "weight": ("loss", "weight", LogLoss()),
    "alpha": ("divergence", "alpha", Renyi(0.5)),
    "kl_weight": ("divergence", "weight", KL()),
}


class Sweep(dict[float, ArviZData]):
    """ArviZ data by value, which :func:`compare` and the plots accept as ``fits``.

    Attributes
    ----------
    parameter
        The name of the setting that was varied.
    """

    parameter: str


def sweep(
    parameter: Literal["beta", "gamma", "weight", "alpha", "kl_weight"],
    values: ArrayLike,
    *,
    draws: int = 1000,
    chains: int = 4,
    var_names: Names = None,
    log_likelihood: bool = False,
    resample: bool = False,
    correct: bool | Literal["auto"] = "auto",
    calibrate: bool | ArrayLike | Mapping[str, ArrayLike] = False,
    progressbar: bool = True,
    client: Any = None,
    random_seed: RandomState = None,
    **choices: Any,
) -> Sweep:
    """Fit a model at several values of one setting, on graphs that are built once.

    Each value gets the search for an optimum that :func:`sample` makes, since a robust loss has
    several. Where that leads near the fit of the middle value, it goes on from that fit.

    Parameters
    ----------
    parameter
        ``"beta"``, ``"gamma"`` or ``"weight"`` of the loss, or ``"alpha"`` or ``"kl_weight"`` of
        the divergence. In a dict of losses or divergences, it is set in each that has it. If that
        choice is left out, it is ``BetaLoss``, ``GammaLoss``, ``LogLoss``, ``Renyi`` or ``KL``.
    values
        A beta or gamma of 1 is the log loss, and an alpha of 1 is KL.
    draws, chains, var_names, log_likelihood, resample, correct, calibrate
        As in :func:`sample`.
    progressbar, random_seed, **choices
        As in :func:`fit`.
    client
        A ``dask.distributed.Client`` to run the refits on. The results are the same.

    Returns
    -------
    Sweep
        A dict of ArviZ data by value, in rising order.

    Warns
    -----
    ConvergenceWarning
        Names the values whose fits should not be trusted.
    UserWarning
        Names the values that are too mild for the outliers, or whose intervals are too narrow.
    """
    check_client(client)
    grid, seed = as_grid("values", values), shared_seed(random_seed)
    usual = [x for x in grid if x != 1 or parameter.endswith("weight")] or grid
    request = Request(draws, chains, var_names, log_likelihood, resample, correct, calibrate)
    path = Path(parameter, grid, usual[(len(usual) - 1) // 2], choices, seed, request.checks)
    check_request(path.run.fit, request)
    read = partial(_draw, request, seed)
    found, _ = path.fit(read, client, progressbar)
    said = {
        f"{parameter}={value:g}": [x for x in findings_of(found[value]) if x.scope != "note"]
        for value in grid
    }
    # A sweep is meant to reach settings that are too mild, and those fits are still right.
    mild = ("breakdown", "too_narrow")
    warn_of({key: [str(x) for x in each if x.kind not in mild] for key, each in said.items()})
    for kind in mild:
        if seen := {key: x for key, each in said.items() for x in each if x.kind == kind}:
            warnings.warn(f"At {', '.join(seen)}: {next(iter(seen.values()))}", stacklevel=2)
    result = Sweep(found)
    result.parameter = parameter
    return result


def _draw(request: Request, seed: int, fit: Fit) -> ArviZData:
    return draw(fit, request, np.random.default_rng(seed))


def as_grid(name: str, values: ArrayLike) -> list[float]:
    grid = np.unique(as_matrix(name, values, Columns(1))[0]).tolist()
    if not grid:
        raise GVIError(f"{name} is empty. Pass at least one number.")
    return grid


class Path:
    """The fits along a grid: one at ``first``, whose graphs and result the others reuse."""

    def __init__(
        self,
        parameter: str,
        grid: list[float],
        first: float,
        choices: dict[str, Any],
        seed: int,
        checks: Checks,
    ) -> None:
        given = Choices.of(choices)
        if parameter not in SETTINGS:
            raise GVIError(f"parameter must be one of {quoted(SETTINGS)}, got {parameter!r}.")
        argument, field, default = SETTINGS[parameter]
        choice = choices.get(argument, default)
        check_kinds(choices.get("loss", {}), choices.get("divergence", {}))
        parts = choice.values() if isinstance(choice, Mapping) else [choice]
        if not any(hasattr(part, field) for part in parts):
            raise GVIError(
                f"The {argument} {choice!r} has no {parameter} to vary. Leave it out, or pass one "
                f"such as {default!r}."
            )
        #: The loss or divergence at each value.
        self.choices = {value: _with(choice, field, value) for value in grid}
        self._argument, self._first, self._seed = argument, first, seed
        self.run = prepare(
            replace(given, **{argument: self.choices[first]}, random_seed=seed), checks
        )

    def fit(
        self, read: Callable[[Fit], Any], client: Any, progressbar: bool
    ) -> tuple[dict[float, Any], dict[float, tuple[str, ...]]]:
        """Return what ``read`` finds in each fit, and the reasons not to trust each."""
        search = self.run.search
        has_one_start = self.run.fit.is_started or search.guess is not None
        self.run.fit.problem.describe()
        fit = self.run.advance(progressbar=progressbar)
        others = {x: choice for x, choice in self.choices.items() if x != self._first}
        outcomes = {self._first: (read(fit), fit.verdict.warnings)}
        again = partial(
            refit,
            fit,
            starts=search.starts,
            searches_again=not has_one_start,
            checks=search.checks,
            seed=self._seed,
            progressbar=progressbar and client is None,
        )
        task = partial(_refit_and_read, again, self._argument, others, read)
        outcomes |= zip(others, run_each(task, list(others), client), strict=True)
        return {x: outcomes[x][0] for x in self.choices}, {x: outcomes[x][1] for x in self.choices}


def _refit_and_read(
    again: Callable[..., Fit],
    argument: str,
    choices: dict[float, Any],
    read: Callable[[Fit], Any],
    value: float,
) -> tuple[Any, tuple[str, ...]]:
    fit = again(**{argument: choices[value]})
    return read(fit), fit.verdict.warnings


def _with(choice: Any, field: str, value: float) -> Any:
    if isinstance(choice, Mapping):
        return {key: _with(part, field, value) for key, part in choice.items()}
    if not hasattr(choice, field):
        return choice
    # At 1, the package's own powers reach a limit that has a class of its own.
    is_ours = type(choice).__module__.startswith("pymc_gvi.")
    if value != 1 or field == "weight" or not is_ours:
        return replace(choice, **{field: value})
    return KL() if field == "alpha" else LogLoss(1 if choice.weight == "auto" else choice.weight)
