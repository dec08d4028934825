"""A fitted approximation, and its draws."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pymc.util import RandomState

from pymc_gvi.api.drawing import draw
from pymc_gvi.api.opvi import FamilyApproximation, read_fit
from pymc_gvi.api.reading import problem_of
from pymc_gvi.api.storage.findings import findings_of
from pymc_gvi.compat import ArviZData, as_generator
from pymc_gvi.errors import GVIError
from pymc_gvi.inference.draw.correction import chains_follow
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.run import refit
from pymc_gvi.inference.runtime import stoppable
from pymc_gvi.verdict import warn_of_each


class GVIApproximation(FamilyApproximation):
    """The PyMC ``Approximation`` that GVI returns.

    ``mean``, ``std`` and ``cov`` are on the unconstrained scale, as in PyMC.
    """

    @property
    def converged(self) -> bool:
        """Whether the fit ended with no ``ConvergenceWarning``."""
        return self._fit.verdict.converged

    @property
    def warnings(self) -> tuple[str, ...]:
        """The reasons not to trust the fit."""
        return self._fit.verdict.warnings

    @property
    def pareto_k(self) -> float:
        """The Pareto k of q against the Gibbs posterior. It is NaN unless the divergence is KL."""
        return self._fit.verdict.pareto_k

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each observed variable's loss."""
        return dict(self._fit.weights)

    def sample(
        self,
        draws: int = 500,
        *,
        random_seed: RandomState = None,
        return_inferencedata: bool = True,
        chains: int = 1,
        var_names: Sequence[str] | None = None,
        log_likelihood: bool = False,
        resample: bool | None = None,
        correct: bool | Literal["auto"] | None = None,
        calibrate: bool | Literal["auto"] | ArrayLike | Mapping[str, ArrayLike] | None = None,
        include_transformed: bool = False,
    ) -> ArviZData:
        """Draw from the approximation, with nothing to compile.

        The arguments are those of :func:`pymc_gvi.sample`. With ``return_inferencedata=False`` the
        result is PyMC's own ``MultiTrace``, by PyMC's slower route. ``include_transformed`` adds
        the unconstrained values. A restored fit is resampled, corrected and calibrated as its
        saved draws were, unless you say otherwise.
        """
        if not return_inferencedata:
            if correct or resample or (calibrate is not None and calibrate is not False):
                raise GVIError("A MultiTrace holds q's own draws. Leave out return_inferencedata.")
            with self.model:
                return super().sample(draws, random_seed=random_seed, return_inferencedata=False)
        given = {"resample": resample, "correct": correct, "calibrate": calibrate}
        changes: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        if resample or correct:  # Each takes the other's place.
            changes = {"resample": False, "correct": False} | changes
        changes |= {"draws": draws, "chains": chains, "var_names": var_names}
        changes |= {"log_likelihood": log_likelihood, "include_transformed": include_transformed}
        rng = as_generator(self.rng.randint(2**30) if random_seed is None else random_seed)
        with stoppable():
            idata = draw(_asking(read_fit(self), changes, rng), rng)
        # What chains mended in the first draws was never reported.
        was_mended = chains_follow(self._fit)
        said = {str(x) for x in self._fit.verdict.findings if not (was_mended and x.scope == "q")}
        warn_of_each([x for x in findings_of(idata) if str(x) not in said], stacklevel=2)
        return idata


def _asking(fit: Fit, changes: dict[str, Any], rng: np.random.Generator) -> Fit:
    """Request draws. If that turns counts into survey weights, or back, q has to follow."""
    asked, graph = fit.asking(**changes), fit.graph
    is_even = all(x.weights.is_even for x in graph.observations.values())
    if is_even or asked.request.has_survey_weights == fit.request.has_survey_weights:
        return asked
    problem = problem_of(graph.bambi or graph.model, asked.request)
    return refit(fit, problem, int(rng.integers(2**30)), True)
