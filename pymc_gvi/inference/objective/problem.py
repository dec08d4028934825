"""A model with a loss, a divergence and a family: everything that is fixed before fitting."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.divergences import KL
from pymc_gvi.errors import GVIError, log, quoted
from pymc_gvi.families import Family
from pymc_gvi.families.base import CHEAP_DENSE, BoundFamily, Context
from pymc_gvi.families.functions import FamilyFunctions
from pymc_gvi.graph.discrete import joint_states
from pymc_gvi.graph.distributions import is_truncated
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import prior_term
from pymc_gvi.graph.structure.roles import Structure, find_structure
from pymc_gvi.graph.structure.series import find_sums
from pymc_gvi.graph.term import Term
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.objective import choices, family_choice
from pymc_gvi.inference.objective.choices import DivergenceChoice, Labels, LossChoice
from pymc_gvi.inference.objective.group_loss import group_losses
from pymc_gvi.inference.objective.objective import Objective
from pymc_gvi.inference.objective.partitioned import Partitioned, Workers
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.losses import CustomLoss, LogLoss, Loss
from pymc_gvi.numerics.execute.backend import check_backend

GRADIENTS = ("auto", "reparameterization", "score")
#: The rows that stand in for all of large data: this many, or this many for each parameter.
STAND_IN_ROWS, ROWS_PER_PARAMETER = 20_000, 2000
SOLVERS = ("auto", "deterministic", "stochastic")


class Problem:
    """Checks every choice against the model, and refuses before any fitting starts."""

    def __init__(
        self,
        graph: ModelGraph,
        loss: LossChoice,
        divergence: DivergenceChoice,
        family: str | Family | BoundFamily,
        *,
        gradient: str = "auto",
        potentials: Labels | None = None,
        backend: str = "auto",
        solver: str = "auto",
        partitions: Partitioned | None = None,
        is_automatic: bool = False,
    ) -> None:
        choices.check_kinds(loss, divergence)
        check_backend(backend)
        for name, value, known in (("gradient", gradient, GRADIENTS), ("solver", solver, SOLVERS)):
            if value not in known:
                raise GVIError(f"{name} must be one of {quoted(known)}, got {value!r}.")
        self.graph, self.backend, self._gradient = graph, backend, gradient
        self.partitions, self.solver = partitions, solver
        self.loss, self.divergence, self.potentials = loss, divergence, potentials
        self.labels = choices.label_potentials(graph, potentials, loss, divergence)
        losses = choices.losses_by_name(graph, loss, self.labels)
        self.states = joint_states(graph)
        self._prior_names = [*graph.free, *(n for n, x in self.labels.items() if x == "prior")]
        #: For each doubted variable, the log of its prior's right part and of its wide one.
        self.doubts: dict[str, tuple[Variable, Variable]] = {}
        data = {name: Scored.of(graph.scorable[name], LogLoss(), backend) for name in losses}
        #: The ordinary posterior's energy, which every fit starts from.
        self.plain = Target(self.prior(), data, self.states, self.temperature)
        self._check_start()
        if partitions:
            workers = Workers(partitions, graph, self._prior_names, backend)
            self.plain = replace(self.plain, data=workers.gathered(self.stand_in_size))
        self.structure = _routed(find_structure(graph), solver, graph.layout.size)
        self.blocks = choices.divergence_blocks(graph, self.structure, divergence, self.labels)
        self._doubt()
        #: The Gibbs posterior's energy: under KL, whatever the divergence.
        self.target = self._under(self.plain, losses)
        #: Whether the family was left to us, here or in the fit that this one goes on from.
        self.is_automatic = is_automatic or (isinstance(family, str) and family == "auto")
        self.without_gradient = self._find_missing_gradients()
        self._bind(family)
        if solver == "deterministic" and self.by_score:
            raise GVIError(
                "solver='deterministic' cannot use the score gradient, which is noisy, and "
                f"{quoted(self.without_gradient) or 'gradient=score'} calls for it. Leave out "
                "solver, or use a loss that has a gradient."
            )

    def changed(self, loss: LossChoice, divergence: DivergenceChoice) -> "Problem":
        """Return the problem under other choices, keeping every graph that still serves."""
        choices.check_kinds(loss, divergence)
        choices.label_potentials(self.graph, self.potentials, loss, divergence)
        other = copy(self)
        other.loss, other.divergence = loss, divergence
        other.plain = replace(self.plain, temperature=other.temperature)
        losses = choices.losses_by_name(self.graph, loss, self.labels)
        other.target = other._under(replace(self.target, temperature=other.temperature), losses)
        other.without_gradient = other._find_missing_gradients()
        if divergence != self.divergence:
            other.blocks = choices.divergence_blocks(
                self.graph, self.structure, divergence, self.labels
            )
            other._doubt()
            other.target = replace(other.target, prior=other.plain.prior)
            if (
                other.doubts
                or self.doubts
                or [x.names for x in other.blocks] != [x.names for x in self.blocks]
            ):
                other.__dict__.pop("_outside_blocks", None)
                return other.in_family(
                    family_choice.options_of(self.family, self.graph.layout, self.is_automatic)
                )
        return other

    def at_powers(self, powers: Mapping[str, float]) -> "Problem":
        """Return the problem with these powers, by name, in the place of each ``"auto"``."""
        if not self.chooses_power:
            return self
        other = copy(self)
        other.loss = choices.at_powers(self.loss, powers)
        other.target = self.target.at_powers(powers)
        return other

    def on_rows(self, rows: Mapping[str, RowWeights]) -> "Problem":
        other = copy(self)
        other.plain, other.target = (
            x.with_data(x.data[name].on_rows(rows[name]) for name in rows)
            for x in (self.plain, self.target)
        )
        return other

    @property
    def stand_in_size(self) -> int:
        return max(STAND_IN_ROWS, ROWS_PER_PARAMETER * self.graph.layout.size)

    def in_family(self, family: str | Family) -> "Problem":
        other = copy(self)
        other._bind(family)
        return other

    def without_series(self) -> "Problem":
        """Return the problem in the automatic family that it would have with no sparse one."""
        other = copy(self)
        other._bind("auto", may_integrate=False)
        return other

    def with_kl_blocks(self) -> "Problem":
        """Return the problem under KL, on the graphs that it has built for its blocks."""
        other = copy(self)
        other.blocks = [replace(block, divergence=KL()) for block in self.blocks]
        return other

    def without_blocks(self) -> "Problem":
        """Return the problem under KL, for comparing q with the posterior and not for fitting."""
        other = copy(self)
        other.blocks = []
        return other

    @property
    def redescends(self) -> bool:
        """Whether some loss is bounded, and so flat far from the data."""
        return any(loss.redescends for loss in self.target.losses.values())

    @property
    def chooses_power(self) -> bool:
        return any(loss.chooses_power for loss in self.target.losses.values())

    @property
    def has_gradient(self) -> bool:
        """Whether the log posterior has one, whatever the loss."""
        return not _without_gradient(self.plain)

    @property
    def temperature(self) -> float:
        return self.divergence.weight if isinstance(self.divergence, KL) else 1.0

    def objective(self, target: Target) -> Objective:
        target = replace(target, prior=self._outside_blocks) if self.blocks else target
        return Objective(target, self.blocks, self.q, self.by_score)

    def loosened_prior(self) -> Term | None:
        """Return the prior with that of centred effects tempered, or None if there are none."""
        centred = [name for name in self.structure.effects if self.structure.involves[name]]
        if not centred:
            return None
        return self.prior(self._prior_names, tempered=centred)

    def prior(
        self,
        names: Sequence[str] | None = None,
        tempered: Sequence[str] = (),
        instead: Mapping[str, Variable] | None = None,
    ) -> Term:
        """Return the prior of some variables and Potentials, as it is doubted."""
        mixtures = {name: pt.logaddexp(*parts) for name, parts in self.doubts.items()}
        names = self._prior_names if names is None else names
        return prior_term(
            self.graph, names, self.backend, None, tempered, mixtures | dict(instead or {})
        )

    def _doubt(self) -> None:
        before, self.doubts = (
            self.doubts,
            choices.doubted_priors(self.graph, self.structure, self.divergence),
        )
        if before or self.doubts:
            self.plain = replace(self.plain, prior=self.prior())

    def describe(self) -> None:
        """Log which variable got what, as ``pm.sample`` lists its step methods."""
        layout = self.graph.layout
        gradient = ", score gradient" if self.by_score else ""
        log.info(f"GVI: {self.family.name} family, {layout.size} parameters{gradient}")
        lines = [
            (repr(loss), [name])
            for name, loss in self.target.losses.items()
            if name in self.plain.data
        ]
        lines += [(f"{x.loss!r} on groups", list(x.keys)) for x in self.target.groups]
        lines += [(repr(block.divergence), block.names) for block in self.blocks]
        lines += [("Doubted", list(self.doubts))]
        taken = {*self.doubts, *(name for block in self.blocks for name in block.names)}
        lines += [(repr(KL(self.temperature)), [x.name for x in layout if x.name not in taken])]
        lines += [("Summed out", [slot.name for slot in layout if slot.discrete])]
        for label, names in lines:
            if names:
                log.info(f"{label}: [{', '.join(names)}]")

    @cached_property
    def _outside_blocks(self) -> Term:
        taken = {n for x in self.blocks for n in (*x.names, *x.prior.joint.potentials)}
        return self.prior([name for name in self._prior_names if name not in taken])

    @cached_property
    def nearby(self) -> np.ndarray:
        """A few draws near the start, where no gradient is zero by symmetry."""
        jitter = np.random.default_rng(0).uniform(-0.1, 0.1, (4, self.graph.layout.size))
        return self.graph.start[: self.graph.layout.size] + jitter

    def _under(self, target: Target, losses: Mapping[str, Loss]) -> Target:
        target = replace(target.each(lambda x: x.under(losses[x.name])), groups=())
        if not (on_groups := choices.effect_losses(self.graph, self.loss)):
            return target
        if not self.has_gradient or _without_gradient(target) or self._gradient == "score":
            raise GVIError(
                f"A loss on the groups of {quoted(on_groups)} needs the gradient of the model and "
                "of the other losses. Use ones that have it, or give the loss to the rows."
            )
        found = group_losses(
            self.graph, self.structure, on_groups, lambda x: self.plain.energy(x)[1], self.nearby[0]
        )
        return replace(target, groups=tuple(x for x in found if x.loss != LogLoss()))

    def _bind(self, family: str | Family | BoundFamily, may_integrate: bool = True) -> None:
        if isinstance(family, BoundFamily):
            self.family, self.family_reason = family, "it was saved with the fit"
        else:
            plain, has_gradient = self.plain, self.has_gradient
            context = Context(
                self.graph.layout,
                self.structure,
                tuple(name for block in self.blocks for name in block.names),
                any(is_truncated(x.distribution) for x in self.graph.observations.values()),
                lambda thetas: plain.energy(thetas, has_gradient)[1],
                self.nearby[0],
                lambda thetas: self.plain.prior.total(self.graph.with_start_state(thetas))[1],
                cache(partial(find_sums, self.graph, self.nearby[0])),
                may_integrate
                and has_gradient
                and not (self.blocks or self.by_score or self.solver == "stochastic"),
            )
            self.family, self.family_reason = family_choice.bind_family(family, context)
        #: The family's draws, density and steps, as functions of arrays.
        self.q = FamilyFunctions(self.family, [block.index for block in self.blocks])
        family_choice.check_blocks(self.q, self.blocks)

    @property
    def by_score(self) -> bool:
        return bool(self.graph.layout.size) and (
            self._gradient == "score" or bool(self.without_gradient)
        )

    def _find_missing_gradients(self) -> list[str]:
        if not self.graph.layout.size:
            return []
        lacking = _without_gradient(self.target)
        lacking += [x for x in self.target.data if x not in lacking and self._has_steps(x)]
        if lacking and self._gradient == "reparameterization":
            raise GVIError(
                f"There is no gradient for {quoted(lacking)}, which "
                "gradient='reparameterization' needs. Use gradient='score' or 'auto'."
            )
        return lacking

    def _has_steps(self, name: str) -> bool:
        """Say whether a variable enters a loss only through steps, and so gets no slope from it."""
        # A robust loss may be flat at the start, so its likelihood is asked instead.
        is_custom = isinstance(self.target.losses[name], CustomLoss)
        scored = (self.target if is_custom else self.plain).data[name]
        slots = [self.graph.layout[x] for x in scored.term.variables_in_steps]
        if not slots or not scored.term.differentiable:
            return False
        slopes = scored.total(self.graph.with_start_state(self.nearby))[1]
        return any(not slopes[:, x.columns].any() for x in slots if not x.discrete)

    def _check_start(self) -> None:
        graph, plain = self.graph, self.plain
        start = graph.start[None, : graph.layout.size]
        if np.isfinite(plain.energy(start, gradient=False)[0]).all() and np.isfinite(start).all():
            return
        broken = [x.name for x in graph.layout if not np.isfinite(graph.start[x.columns]).all()]
        raise GVIError(
            f"The log density of {quoted(broken or self.culprits(plain, graph.start[None]))} is "
            "not finite at the start. Look for NaN or infinity in the predictors and for data "
            "outside the likelihood's support, or pass a valid start= or initval."
        )

    def culprits(self, target: Target, thetas: np.ndarray) -> list[str]:
        """Name the variables whose prior or loss is not finite at some of these full draws."""
        with np.errstate(all="ignore"):
            totals = {
                name: prior_term(self.graph, [name], "numpy").total(thetas, gradient=False)[0]
                for name in self._prior_names
            }
            totals |= {name: x.total(thetas, False)[0] for name, x in target.data.items()}
        return [name for name, total in totals.items() if not np.isfinite(total).all()]


def _without_gradient(target: Target) -> list[str]:
    terms = {name: x.term for name, x in target.data.items()} | {"the prior": target.prior}
    return [name for name, term in terms.items() if not term.differentiable]


def _routed(structure: Structure, solver: str, size: int) -> Structure:
    """Let ``solver`` overrule the graph on whether the model is trained as a network."""
    if solver == "deterministic":
        return replace(structure, is_network=False, has_inducing_points=False)
    if solver == "stochastic" and size > CHEAP_DENSE and not structure.effects:
        return replace(structure, is_network=True)
    return structure
