"""The prior of some free variables, as a density on their unconstrained coordinates."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pytensor.graph import Variable

from pymc_gvi.compat import default_transform
from pymc_gvi.graph.layout import Layout
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.term import Term


def prior_term(
    graph: ModelGraph,
    names: Sequence[str],
    backend: str,
    layout: Layout | None = None,
    tempered: Sequence[str] = (),
    instead: Mapping[str, Variable] | None = None,
) -> Term:
    """Return minus the summed log prior of the named variables and Potentials.

    Those that are ``tempered`` count for a third. Some may have another log density ``instead``.
    """
    logps = graph.priors | graph.potentials | dict(instead or {})
    parts = [logps[name].sum() / (3.0 if name in tempered else 1.0) for name in names]
    energy = -pt.add(np.float64(0), *parts)
    layout = layout or graph.layout
    theta = graph.start[graph.layout.indices(slot.name for slot in layout)]
    return Term({"loss": energy}, layout, theta, backend)


class Prior:
    """The joint prior of variables that hold their own parents.

    Parameters
    ----------
    names
        The variables, in the order of their coordinates.
    potentials
        Potentials of these variables alone, that count as prior.
    """

    def __init__(
        self, graph: ModelGraph, names: Sequence[str], potentials: Sequence[str] = ()
    ) -> None:
        self.names, self.potentials = list(names), list(potentials)
        self.layout = graph.layout.only(names)
        self.start = graph.start[graph.layout.indices(names)]
        self.improper = [
            name for name in names if isinstance(graph.free[name].owner.op, FlatRV | HalfFlatRV)
        ]
        #: Whether it integrates to 1. A transform of the user's own may cut off some of the mass.
        self.is_normalised = not potentials and all(_keeps_support(graph, name) for name in names)
        self._graph = graph

    def energy(self, thetas: np.ndarray, gradient: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return minus the log density of each draw, and its gradient."""
        return self._joint.total(thetas, gradient)

    @cached_property
    def factorises(self) -> bool:
        """Whether every coordinate is independent of the others."""
        if len(self.names) > 1 or self.potentials:
            return False
        if self.layout.size == 1:
            return True
        if self._coordinates.shape != self.layout[self.names[0]].shape:
            return False
        # A log density can have the shape of its variable and still couple the entries.
        moved = np.arange(self.layout.size) % 2 == np.array([[2], [0], [1]])
        energies = self.coordinate_energies(self.start + 0.37 * moved)
        return bool(np.all((energies == energies[0]) | moved))

    def coordinate_energies(self, thetas: np.ndarray) -> np.ndarray:
        """Return minus the log density of each coordinate, for a prior that factorises."""
        if self.layout.size == 1:
            return self.energy(thetas, gradient=False)[0][:, None]
        return self._coordinates.pointwise(["loss"], thetas)[0].reshape(thetas.shape)

    @cached_property
    def _joint(self) -> Term:
        return prior_term(self._graph, self.names + self.potentials, "auto", self.layout)

    @cached_property
    def _coordinates(self) -> Term:
        energies = -self._graph.priors[self.names[0]]
        return Term({"loss": energies}, self.layout, self.start, "auto")


def _keeps_support(graph: ModelGraph, name: str) -> bool:
    rv = graph.free[name]
    transform = graph.model.rvs_to_transforms[rv]
    return transform is None or type(transform) is type(default_transform(rv.owner.op, rv))
