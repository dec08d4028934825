"""The third choice: the shapes that the posterior may take."""

from pymc_gvi.families.conditional import Conditional
from pymc_gvi.families.family import Family
from pymc_gvi.families.fullrank import FullRank
from pymc_gvi.families.lowrank import LowRank
from pymc_gvi.families.meanfield import MeanField
from pymc_gvi.families.sparse import Sparse

__all__ = ["Conditional", "Family", "FullRank", "LowRank", "MeanField", "Sparse"]
