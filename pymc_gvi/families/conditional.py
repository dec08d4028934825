"""A family for hierarchies, in which the spread of group effects follows the group scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.families.base import BoundFamily, Context
from pymc_gvi.families.conditional_density import BoundConditional
from pymc_gvi.families.family import Family
from pymc_gvi.graph.structure.coupling import by_confounding, find_blocks
from pymc_gvi.numerics.solvers.gaussian import Pattern

#: The most coordinates that are not local.
MAX_GLOBAL = 1000
#: The most coordinates that the others' spread depends on, unless a divergence needs more.
MAX_DRIVERS = 40
#: Local locations are quadratic in this many global coordinates, at most. With more local ones
#: than the second number, the global ones are pinned down, and a line is enough.
MAX_CURVED, MAX_CURVED_LOCALS = 8, 600


@dataclass(frozen=True)
class Conditional(Family):
    r"""Local variables whose location and spread depend on the global ones.

    With :math:`h` the standardised scales and hyperparameters, which may be skewed, every other
    coordinate is

    .. math:: z = c + A h + e^{Bh} \big(u + U h + Q + L\,T(h)\,e^{C(h)} \varepsilon\big),

    which spans the centred and non-centred forms of a hierarchy. :math:`L` correlates the effects
    of one group with each other and with the global variables, so cost grows linearly with the
    number of groups. With few groups, :math:`Q` is quadratic in the global variables, and the unit
    triangle :math:`T` lets a group's correlations follow them. Each coordinate of
    :math:`\varepsilon` may be skewed, as the rate of a group with few counts is.

    Parameters
    ----------
    local
        The names of the local variables. By default, the group effects that the graph shows.
    """

    local: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.local is not None:
            names = (self.local,) if isinstance(self.local, str) else tuple(self.local)
            object.__setattr__(self, "local", names)

    def bind(self, context: Context) -> BoundFamily:
        layout, structure = context.layout, context.structure
        names = [slot.name for slot in layout.continuous]
        local = self.local_names(context)
        if unknown := [name for name in local if name not in names]:
            raise GVIError(
                f"Conditional(local=...) names {quoted(unknown)}, but the continuous free "
                f"variables are {quoted(names)}."
            )
        if clash := [name for name in context.gaussian if name in local]:
            raise GVIError(
                f"Under the conditional family, the local variables {quoted(clash)} can only have "
                "KL(). Take them out of the divergence, or use family='fullrank'."
            )
        shared = [name for name in names if name not in local]
        if (count := len(layout.indices(shared))) > MAX_GLOBAL:
            raise GVIError(
                f"The conditional family holds at most {MAX_GLOBAL} global parameters, and this "
                f"model has {count}. Name more in Conditional(local=...), or use family='lowrank'."
            )
        parents = {parent for name in local for parent in structure.effects.get(name, ())}
        # Scales come first, so that each one's own marginal can be skewed.
        ranked = sorted(shared, key=lambda x: (x not in structure.scales, x not in parents))
        drivers: list[str] = []
        for name in ranked:
            has_room = len(layout.indices([*drivers, name])) <= MAX_DRIVERS
            if name in context.gaussian or (has_room and name in parents | structure.scales):
                drivers.append(name)
        dense, blocks = find_blocks(layout, local, context.gradient, context.theta)
        others = layout.indices(x for x in shared if x not in drivers)
        others = by_confounding(others, layout.indices(local), context.gradient, context.theta)
        core = np.concatenate([layout.indices(drivers), others, layout.indices(dense)])
        pattern, leading = Pattern.of(core, blocks), len(layout.indices(drivers))
        skewed = int(not context.gaussian)
        is_local = np.isin(pattern.order[leading:], layout.indices(local)).astype(int)
        curved = min(len(core), MAX_CURVED) * (pattern.blocks.size <= MAX_CURVED_LOCALS)
        is_scaled = np.isin(structure.scaled_by, layout.indices(drivers))
        is_scaled &= layout.marks(local)
        scaled_by = np.where(is_scaled, structure.scaled_by, -1)
        return BoundConditional(
            layout.size, pattern.core, pattern.blocks, leading, skewed, curved, is_local, scaled_by
        )

    def local_names(self, context: Context) -> list[str]:
        if self.local is not None:
            return list(self.local)
        # A single number with a hyperprior is a hyperparameter itself.
        return [name for name in context.structure.effects if context.layout[name].size > 1]
