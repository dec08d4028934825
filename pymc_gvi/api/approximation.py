"""A fitted approximation, and its draws."""

from collections.abc import Mapping, Sequence
from typing import Literal

from numpy.typing import ArrayLike
from pymc.util import RandomState

from pymc_gvi.api.drawing import draw
from pymc_gvi.api.opvi import FamilyApproximation, read_fit
from pymc_gvi.api.storage.record import findings_of
from pymc_gvi.compat import ArviZData, as_generator
from pymc_gvi.errors import GVIError
from pymc_gvi.inference.draw.request import Request
from pymc_gvi.inference.runtime import stoppable
from pymc_gvi.verdict import warn_of_each


class GVIApproximation(FamilyApproximation):
    """The PyMC ``Approximation`` that GVI returns.

    ``mean``, ``std`` and ``cov`` are on the unconstrained scale, as in PyMC.
    """

    #: False if only corrected draws were seen so far, so that q's faults were never reported.
    _has_warned = True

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
        resample: bool = False,
        correct: bool | Literal["auto"] = False,
        calibrate: bool | ArrayLike | Mapping[str, ArrayLike] = False,
        include_transformed: bool = False,
    ) -> ArviZData:
        """Draw from the approximation, with nothing to compile.

        The arguments are those of :func:`pymc_gvi.sample`. With ``return_inferencedata=False`` the
        result is PyMC's own ``MultiTrace``, by PyMC's slower route. ``include_transformed`` adds
        the unconstrained values. A restored fit whose q fell short, and was corrected unasked, is
        corrected again.
        """
        if not return_inferencedata:
            if correct or resample or calibrate is not False:
                raise GVIError("A MultiTrace holds q's own draws. Leave out return_inferencedata.")
            with self.model:
                return super().sample(draws, random_seed=random_seed, return_inferencedata=False)
        # Chains made the draws of this restored fit, and its q was never meant to stand alone.
        is_mended = not self._has_warned and self._fit.verdict.about("q") and not resample
        correct = True if is_mended and self._fit.problem.is_automatic else correct
        request = Request(
            draws,
            chains,
            var_names,
            log_likelihood,
            resample,
            correct,
            calibrate,
            include_transformed,
        )
        seed = self.rng.randint(2**30) if random_seed is None else random_seed
        with stoppable():
            idata = draw(read_fit(self), request, as_generator(seed))
        verdict = self._fit.verdict
        said = verdict.doubts if self._has_warned else verdict.about("fit", "spread")
        known = set(map(str, said))
        warn_of_each([x for x in findings_of(idata) if str(x) not in known], stacklevel=2)
        return idata
