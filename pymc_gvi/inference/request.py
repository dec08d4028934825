"""What the user asked for. It never changes, and is saved beside what was decided."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Literal

from pymc_gvi.divergences import KL, Divergence, Doubt
from pymc_gvi.errors import GVIError, check_count, quoted
from pymc_gvi.families import Family
from pymc_gvi.families.base import BoundFamily
from pymc_gvi.losses import LogLoss, Loss
from pymc_gvi.numerics.execute.backend import check_backend

LossChoice = Loss | Mapping[str, Loss]
DivergenceChoice = Divergence | Mapping[str | tuple[str, ...], Divergence]
Labels = Mapping[str, Literal["prior", "data"]]
# Compared by identity, to tell a choice that was left out from one that was made.
DEFAULT_LOSS, DEFAULT_DIVERGENCE = LogLoss(), KL()
GRADIENTS = ("auto", "reparameterization", "score")
SOLVERS = ("auto", "deterministic", "stochastic")


@dataclass(frozen=True, eq=False)
class Request:
    """:class:`~pymc_gvi.GVI` and :func:`~pymc_gvi.sample` document the fields."""

    loss: LossChoice = DEFAULT_LOSS
    divergence: DivergenceChoice = DEFAULT_DIVERGENCE
    family: str | Family | BoundFamily = "auto"
    gradient: str = "auto"
    potentials: Labels | None = None
    starts: int | str = "auto"
    start: Mapping[str, Any] | None = None
    backend: str = "auto"
    solver: str = "auto"
    sample_weight: Any = None
    _: KW_ONLY
    draws: int = 1000
    chains: int = 4
    var_names: Sequence[str] | None = None
    log_likelihood: bool = False
    resample: bool = False
    correct: bool | Literal["auto"] = False
    calibrate: Any = False
    include_transformed: bool = False

    def __post_init__(self) -> None:
        check_kinds(self.loss, self.divergence)
        check_backend(self.backend)
        check_count("draws, the only argument without a keyword,", self.draws)
        check_count("chains", self.chains)
        if self.starts != "auto":
            check_count("starts, unless 'auto',", self.starts)
        for name, known in (("gradient", GRADIENTS), ("solver", SOLVERS)):
            if (value := getattr(self, name)) not in known:
                raise GVIError(f"{name} must be one of {quoted(known)}, got {value!r}.")
        if self.correct is not True and self.correct is not False and self.correct != "auto":
            raise GVIError(f"correct must be 'auto', True or False, got {self.correct!r}.")
        if self.resample and self.correct is True:
            raise GVIError("resample=True and correct=True do the same job. Keep one of them.")

    def but(self, **changes: Any) -> "Request":
        known = [x.name for x in fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise GVIError(
                f"GVI has no argument {quoted(unknown)}. Its arguments are "
                f"{quoted(['model', 'random_seed', *known])}, where "
                "start holds initial values. It needs no step count, though "
                "GVI(...).fit(n) caps the steps."
            )
        return replace(self, **changes)

    def without_draws(self) -> "Request":
        """Return the choices of the fit alone."""
        return Request(*(getattr(self, x.name) for x in fields(self) if not x.kw_only))

    @property
    def is_automatic(self) -> bool:
        """Whether the family was left to us."""
        return self.family == "auto"

    @property
    def is_bayes(self) -> bool:
        """Whether the answer is an ordinary posterior."""
        is_kl = all(x == KL() or isinstance(x, Doubt) for x in parts_of(self.divergence))
        return is_kl and all(x == LogLoss() for x in parts_of(self.loss))

    @property
    def chooses_power(self) -> bool:
        return any(x.chooses_power for x in parts_of(self.loss))

    @property
    def temperature(self) -> float:
        return self.divergence.weight if isinstance(self.divergence, KL) else 1.0

    @property
    def insists_on_calibrating(self) -> bool:
        return self.calibrate is not False and not self.may_calibrate

    @property
    def may_calibrate(self) -> bool:
        """Whether it is left to the check on the spread."""
        return isinstance(self.calibrate, str) and self.calibrate == "auto"

    @property
    def has_survey_weights(self) -> bool:
        """Whether any weights of rows are a survey's, and not counts."""
        return self.insists_on_calibrating


def check_kinds(loss: Any, divergence: Any) -> None:
    """Refuse a choice that is not a loss, or not a divergence."""
    for argument, choice, kind, example in (
        ("loss", loss, Loss, "BetaLoss(1.25)"),
        ("divergence", divergence, Divergence, "Renyi(0.5)"),
    ):
        for item in parts_of(choice):
            if isinstance(item, kind):
                continue
            if isinstance(item, Loss | Divergence):
                other = "loss" if isinstance(item, Loss) else "divergence"
                raise GVIError(f"{item!r} is a {other}, not a {argument}. Pass it as {other}=.")
            raise GVIError(
                f"{argument} must be an object such as gvi.{example}, or a dict of them by "
                f"variable, got {item!r}."
            )


def parts_of(choice: Any) -> list:
    """Return the losses or divergences of a choice, which may be a dict of them."""
    return list(choice.values()) if isinstance(choice, Mapping) else [choice]
