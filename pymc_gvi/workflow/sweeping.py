"""Fit a model at several values of one setting."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pymc.util import RandomState

from pymc_gvi.api.drawing import check_draws, draw
from pymc_gvi.api.preparation import prepare
from pymc_gvi.api.reading import changed
from pymc_gvi.api.storage.choices import is_ours
from pymc_gvi.api.storage.findings import findings_of
from pymc_gvi.compat import ArviZData
from pymc_gvi.divergences import KL, Renyi
from pymc_gvi.divergences.doubt import Doubt
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.plan import before_draws, solving
from pymc_gvi.inference.request import Request, check_kinds, parts_of
from pymc_gvi.inference.run import Run, refit
from pymc_gvi.inputs import Columns, as_matrix
from pymc_gvi.losses import BetaLoss, GammaLoss, LogLoss
from pymc_gvi.workflow.draws import Names
from pymc_gvi.workflow.parallel import check_client, run_each, shared_seed, warn_of

#: For each setting: the argument that holds it, its field there, and that argument's default.
SETTINGS: dict[str, tuple[str, str, Any]] = {
    "beta": ("loss", "beta", BetaLoss(1.5)),
    "gamma": ("loss", "gamma", GammaLoss(1.5)),
    "weight": ("loss", "weight", LogLoss()),
    "alpha": ("divergence", "alpha", Renyi(0.5)),
    "kl_weight": ("divergence", "weight", KL()),
    "chance": ("divergence", "chance", Doubt()),
}


#: The values at which the package's own choices become the log loss or KL.
LIMITS = {"beta": 1, "gamma": 1, "alpha": 1, "chance": 0}


class Sweep(dict[float, ArviZData]):
    """ArviZ data by value, which :func:`compare` and the plots accept as ``fits``.

    Attributes
    ----------
    parameter
        The name of the setting that was varied.
    """

    parameter: str


def sweep(
    parameter: Literal["beta", "gamma", "weight", "alpha", "kl_weight", "chance"],
    values: ArrayLike,
    *,
    draws: int = 1000,
    chains: int = 4,
    var_names: Names = None,
    log_likelihood: bool = False,
    resample: bool = False,
    correct: bool | Literal["auto"] = "auto",
    calibrate: bool | Literal["auto"] | ArrayLike | Mapping[str, ArrayLike] = "auto",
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
        ``"beta"``, ``"gamma"`` or ``"weight"`` of the loss, or ``"alpha"``, ``"kl_weight"`` or
        ``"chance"`` of the divergence. In a dict of losses or divergences, it is set in each that
        has it. If that choice is left out, it is ``BetaLoss``, ``GammaLoss``, ``LogLoss``,
        ``Renyi``, ``KL`` or ``Doubt``.
    values
        A beta or gamma of 1 is the log loss, and an alpha of 1 or a chance of 0 is KL.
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
    usual = [x for x in grid if x != LIMITS.get(parameter)] or grid
    choices |= {"draws": draws, "chains": chains, "var_names": var_names, "correct": correct}
    choices |= {"log_likelihood": log_likelihood, "resample": resample, "calibrate": calibrate}
    path = Path(parameter, grid, usual[(len(usual) - 1) // 2], **choices)
    check_draws(path.start)
    found = path.fit(partial(_draw, seed), seed, True, client, progressbar)
    said = {
        f"{parameter}={value:g}": [x for x in findings_of(found[value]) if x.scope != "note"]
        for value in grid
    }
    # A sweep is meant to reach settings that are too mild, and those fits are still right.
    mild = ("breakdown", "too_narrow", "off_centre")
    warn_of({key: [str(x) for x in each if x.kind not in mild] for key, each in said.items()})
    for kind in mild:
        if seen := {key: x for key, each in said.items() for x in each if x.kind == kind}:
            warnings.warn(f"At {', '.join(seen)}: {next(iter(seen.values()))}", stacklevel=2)
    result = Sweep(found)
    result.parameter = parameter
    return result


def _draw(seed: int, fit: Fit) -> ArviZData:
    return draw(fit, np.random.default_rng(seed), is_judged=True)


def as_grid(name: str, values: ArrayLike) -> list[float]:
    grid = np.unique(as_matrix(name, values, Columns(1))[0]).tolist()
    if not grid:
        raise GVIError(f"{name} is empty. Pass at least one number.")
    return grid


class Path:
    """The fits along a grid: one at ``first``, whose graphs and result the others reuse."""

    def __init__(
        self, parameter: str, grid: list[float], first: float, /, model: Any = None, **choices: Any
    ) -> None:
        if parameter not in SETTINGS:
            raise GVIError(f"parameter must be one of {quoted(SETTINGS)}, got {parameter!r}.")
        argument, field, default = SETTINGS[parameter]
        choice = choices.get(argument, default)
        check_kinds(choices.get("loss", {}), choices.get("divergence", {}))
        if not any(hasattr(part, field) for part in parts_of(choice)):
            raise GVIError(
                f"The {argument} {choice!r} has no {parameter} to vary. Leave it out, or pass one "
                f"such as {default!r}."
            )
        #: The loss or divergence at each value.
        self.choices = {value: _with(choice, field, value) for value in grid}
        self._argument, self._first = argument, first
        self.start = prepare(model, **choices | {argument: self.choices[first]})

    def fit(
        self,
        read: Callable[[Fit], Any],
        seed: int,
        is_checked: bool,
        client: Any,
        progressbar: bool,
    ) -> dict[float, Any]:
        """Return what ``read`` finds in each fit."""
        self.start.problem.describe()
        stages = before_draws(self.start) if is_checked else solving(self.start)
        fit = Run(self.start, stages, seed).advance(progressbar=progressbar)
        others = [x for x in self.choices if x != self._first]
        requests = [fit.request.but(**{self._argument: self.choices[x]}) for x in others]
        shows = progressbar and client is None

        def again(request: Request) -> Any:
            return read(refit(fit, changed(fit.problem, request), seed, is_checked, shows))

        found = {self._first: read(fit)}
        found.update(zip(others, run_each(again, requests, client), strict=True))
        return {x: found[x] for x in self.choices}


def _with(choice: Any, field: str, value: float) -> Any:
    if isinstance(choice, Mapping):
        return {key: _with(part, field, value) for key, part in choice.items()}
    if not hasattr(choice, field):
        return choice
    if value != LIMITS.get(field) or not is_ours(type(choice)):
        return replace(choice, **{field: value})
    if field in ("alpha", "chance"):
        return KL()
    return LogLoss(1 if choice.weight == "auto" else choice.weight)
