"""What every divergence provides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from pymc_gvi.divergences.block import BlockPrior, Factor
from pymc_gvi.divergences.marginal import Dual, Marginal


class Divergence(ABC):
    """A divergence from q to the prior, on one block. Subclasses are frozen dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    #: The most coordinates in a block, if the divergence degenerates in many.
    max_size: ClassVar[int | None] = None
    #: Whether a prior with no normaliser is refused.
    needs_proper_prior: ClassVar[bool] = True

    @abstractmethod
    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        """Return the divergence, with its gradient."""

    def objection(self, factor: Factor) -> str | None:
        """Say why the divergence is undefined for this prior, as the end of "its prior ..."."""
        return None

    def caution(self, q: Marginal, prior: BlockPrior) -> str | None:
        """Say why a fitted ``q`` should not be trusted."""
        return None
