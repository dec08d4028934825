"""The draws that are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pymc_gvi.errors import GVIError, check_count
from pymc_gvi.inference.draw import sandwich
from pymc_gvi.inference.draw.calibration import clusters_of
from pymc_gvi.inference.fit import Fit

Checks = Literal["always", "never", "auto", "later"]


@dataclass(frozen=True)
class Request:
    """:func:`~pymc_gvi.sample` documents the fields."""

    draws: int
    chains: int
    var_names: Sequence[str] | None = None
    log_likelihood: bool = False
    resample: bool = False
    correct: bool | Literal["auto"] = False
    calibrate: Any = False
    include_transformed: bool = False

    def check(self, fit: Fit) -> None:
        """Refuse draws that cannot be had."""
        check_count("draws", self.draws)
        check_count("chains", self.chains)
        if self.calibrate is not False:
            clusters_of(fit, self.calibrate)
        if self.correct is not True and self.correct is not False and self.correct != "auto":
            raise GVIError(f"correct must be 'auto', True or False, got {self.correct!r}.")
        if self.resample and self.correct is True:
            raise GVIError("resample=True and correct=True do the same job. Keep one of them.")
        if (self.resample or self.correct is True) and fit.problem.blocks:
            argument = "resample" if self.resample else "correct"
            raise GVIError(
                f"{argument}=True targets the Gibbs posterior, which is the answer under KL only. "
                "Leave it out, or use divergence=KL()."
            )

    @property
    def checks(self) -> Checks:
        """When the plan of a fit for these draws should run chains."""
        if self.correct is True:
            return "later"
        return "auto" if self.correct and not self.resample else "always"

    @property
    def length(self) -> int:
        """The draws that each chain makes. The sandwich needs many, however few are wanted."""
        return max(self.draws, (self.calibrate is not False) * -(-sandwich.DRAWS // self.chains))
