"""A model with a request: everything that is fixed before fitting."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.divergences import KL
from pymc_gvi.errors import GVIError, log, quoted
from pymc_gvi.families.base import CHEAP_DENSE, BoundFamily, Context
from pymc_gvi.families.family import Family
from pymc_gvi.families.functions import FamilyFunctions
from pymc_gvi.families.meanfield import BoundMeanField
from pymc_gvi.graph.discrete import joint_states
from pymc_gvi.graph.distributions import is_truncated
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.predictors import far_rows
from pymc_gvi.graph.prior import prior_term
from pymc_gvi.graph.structure.roles import Structure, find_structure
from pymc_gvi.graph.structure.series import find_sums
from pymc_gvi.graph.term import Term
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.objective import choices, family_choice
from pymc_gvi.inference.objective.choices import Block
from pymc_gvi.inference.objective.group_loss import group_losses
from pymc_gvi.inference.objective.objective import Objective
from pymc_gvi.inference.objective.partitioned import Partitioned, Workers
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.inference.objective.target import Addend, Target
from pymc_gvi.inference.request import Request
from pymc_gvi.inference.runtime import check_time
from pymc_gvi.losses import CustomLoss, LogLoss

#: The rows that stand in for all of large data: this many, or this many for each parameter.
STAND_IN_ROWS, ROWS_PER_PARAMETER = 20_000, 2000


@dataclass(frozen=True, eq=False)
class Problem:
    """Made by :meth:`of`, which refuses any choice that does not suit the model.

    Attributes
    ----------
    labels
        Whether each Potential is prior or data.
    plain, target
        The energy under the log loss, and under the request's losses. Both are under KL.
    doubts
        For each doubted variable, the log of its prior's right part and of its wide one.
    blocks
        The variables that have another divergence than KL.
    q
        The family's draws, density and steps, as functions of arrays.
    """

    graph: ModelGraph
    request: Request
    partitions: Partitioned | None
    labels: dict[str, str]
    structure: Structure
    plain: Target
    target: Target
    q: FamilyFunctions
    family_reason: str = "it was saved with the fit"
    doubts: Mapping[str, tuple[Variable, Variable]] = field(default_factory=dict)
    blocks: Sequence[Block] = ()

    @classmethod
    def of(
        cls,
        graph: ModelGraph,
        request: Request,
        partitions: Partitioned | None = None,
        family: BoundFamily | None = None,
    ) -> "Problem":
        """``family`` is that of a saved fit."""
        labels = choices.label_potentials(graph, request)
        priors = _prior_names(graph, labels)
        scored = choices.losses_by_name(graph, request.loss, labels)
        data = {x: Scored.of(graph.scorable[x], LogLoss(), request.backend) for x in scored}
        plain = Target(prior_term(graph, priors, request.backend), data, joint_states(graph))
        structure = _routed(find_structure(graph), request.solver, graph.layout.size)
        q = FamilyFunctions(BoundMeanField(graph.layout.size))
        ordinary = cls(graph, Request(), partitions, labels, structure, plain, plain, q)
        ordinary._check_start([name for name, x in scored.items() if x.is_tailored])
        if partitions:
            workers = Workers(partitions, graph, priors, request.backend)
            plain = replace(plain, data=workers.gathered(ordinary.stand_in_size))
        problem = replace(ordinary, plain=plain, target=plain)._under(request)
        return problem._with_family(family) if family else problem.in_family(request.family)

    def changed(self, request: Request) -> "Problem":
        """Return the problem under another loss or divergence, with every graph that serves."""
        other = self._under(request)
        needs = [([x.names for x in y.blocks], y.by_score) for y in (self, other)]
        return other if needs[0] == needs[1] else other.in_family(request.family)

    def on_rows(self, rows: Mapping[str, RowWeights]) -> "Problem":
        plain, target = (
            x.with_data(x.data[name].on_rows(rows[name]) for name in rows)
            for x in (self.plain, self.target)
        )
        return replace(self, plain=plain, target=target)

    def in_family(
        self, family: str | Family | BoundFamily, may_be_sparse: bool = True
    ) -> "Problem":
        graph, has_gradient = self.graph, self.has_gradient
        is_exact = not (self.blocks or self.by_score or self.request.solver == "stochastic")
        context = Context(
            graph.layout,
            self.structure,
            tuple(name for block in self.blocks for name in block.names),
            any(map(is_truncated, graph.likelihoods)),
            lambda thetas: self.plain.energy(thetas, has_gradient)[1],
            self.nearby[0],
            lambda thetas: self.plain.prior.total(graph.with_start_state(thetas))[1],
            cache(partial(find_sums, graph, self.nearby[0])),
            may_be_sparse and has_gradient and is_exact,
        )
        bound, reason = family_choice.bind_family(family, context)
        return replace(self._with_family(bound), family_reason=reason)

    @property
    def family(self) -> BoundFamily:
        return self.q.family

    @property
    def stand_in_size(self) -> int:
        return max(STAND_IN_ROWS, ROWS_PER_PARAMETER * self.graph.layout.size)

    @property
    def has_gradient(self) -> bool:
        """Whether the log posterior has one, whatever the loss."""
        return not _without_gradient(self.plain)

    @cached_property
    def without_gradient(self) -> list[str]:
        """The variables whose loss has none, and the prior if it has none."""
        if not self.graph.layout.size:
            return []
        lacking = _without_gradient(self.target)
        return lacking + [x for x in self.target.data if x not in lacking and self._has_steps(x)]

    @property
    def by_score(self) -> bool:
        is_asked = self.request.gradient == "score" and self.graph.layout.size > 0
        return is_asked or bool(self.without_gradient)

    @property
    def is_stochastic(self) -> bool:
        return self.request.solver == "stochastic" or self.structure.is_network or self.by_score

    @property
    def has_one_start(self) -> bool:
        """Whether Newton's method cannot fit the loss, so that no optima are compared."""
        return bool(self.without_gradient) or self.structure.is_network

    @property
    def is_saturated(self) -> bool:
        """Whether the fit could pass through every row, as a latent series can."""
        data = self.plain.data.values()
        sizes = (x.rows.total * x.rows.scale * np.prod(x.term.shape[1:]) for x in data)
        return bool(self.graph.layout.size >= sum(sizes))

    @property
    def why_unchecked(self) -> str | None:
        """Why q has no posterior to be compared with, if that is so."""
        if self.blocks:
            return "another divergence than KL has no posterior to compare with"
        return "a network's weights have too many modes" if self.structure.is_network else None

    @cached_property
    def nearby(self) -> np.ndarray:
        """A few draws near the start, where no gradient is zero by symmetry."""
        jitter = np.random.default_rng(0).uniform(-0.1, 0.1, (4, self.graph.layout.size))
        return self.graph.origin + jitter

    def objective(self, target: Target) -> Objective:
        if self.blocks:  # These move q from the optimum that the fences stand around.
            target = replace(target, prior=self._outside_blocks, fences=())
        return Objective(target, self.blocks, self.q, self.by_score)

    def prior(
        self,
        leave_out: Collection[str] = (),
        tempered: Sequence[str] = (),
        instead: Mapping[str, Variable] | None = None,
    ) -> Term:
        """Return the prior as it is doubted. Some variables may have another one ``instead``."""
        logps = {name: pt.logaddexp(*x) for name, x in self.doubts.items()} | dict(instead or {})
        names = [x for x in _prior_names(self.graph, self.labels) if x not in leave_out]
        return prior_term(self.graph, names, self.request.backend, None, tempered, logps)

    def culprits(self, target: Target, thetas: np.ndarray) -> list[str]:
        """Name the variables whose prior or loss is not finite at some of these full draws."""
        names = _prior_names(self.graph, self.labels)
        priors = {x: prior_term(self.graph, [x], "numpy") for x in names}
        addends: dict[str, Addend] = {**priors, **target.data}
        return [n for n, x in addends.items() if not np.isfinite(x.total(thetas, False)[0]).all()]

    def describe(self) -> None:
        """Log which variable got what, as ``pm.sample`` lists its step methods."""
        layout, target = self.graph.layout, self.target
        gradient = ", score gradient" if self.by_score else ""
        log.info(f"GVI: {self.family.name} family, {layout.size} parameters{gradient}")
        lines = [(repr(x.loss), [name]) for name, x in target.data.items()]
        lines += [(f"{x.loss!r} on groups", list(x.keys)) for x in target.groups]
        lines += [(repr(block.divergence), block.names) for block in self.blocks]
        lines += [("Doubted", list(self.doubts))]
        taken = {*self.doubts, *(name for block in self.blocks for name in block.names)}
        lines += [(repr(KL(target.temperature)), [x.name for x in layout if x.name not in taken])]
        lines += [("Summed out", [slot.name for slot in layout if slot.discrete])]
        for label, names in lines:
            if names:
                log.info(f"{label}: [{', '.join(names)}]")

    @cached_property
    def _outside_blocks(self) -> Term:
        return self.prior({n for x in self.blocks for n in (*x.names, *x.prior.joint.potentials)})

    def _with_family(self, family: BoundFamily) -> "Problem":
        q = FamilyFunctions(family, [block.index for block in self.blocks])
        family_choice.check_blocks(q, self.blocks)
        return replace(self, q=q)

    def _under(self, request: Request) -> "Problem":
        graph, prior, problem = self.graph, self.plain.prior, replace(self, request=request)
        choices.label_potentials(graph, request)
        if request.divergence != self.request.divergence:
            asked = graph, self.structure, request.divergence
            blocks = choices.divergence_blocks(*asked, self.labels)
            doubts = choices.doubted_priors(*asked)
            problem = replace(problem, blocks=blocks, doubts=doubts)
            prior = problem.prior() if doubts or self.doubts else prior
        plain = replace(self.plain, prior=prior, temperature=request.temperature)
        losses = choices.losses_by_name(graph, request.loss, self.labels)
        scored = self.target.data.items()
        target = plain.with_data(x.under(losses[name]).bounded() for name, x in scored)
        plain = plain.each(lambda x: x.without(target.data[x.name].far))
        problem = replace(problem, plain=plain, target=target)
        problem._check_solver()
        if not (on_groups := choices.effect_losses(graph, request.loss)):
            return problem
        if problem.by_score or not problem.has_gradient:
            raise GVIError(
                f"A loss on the groups of {quoted(on_groups)} needs the gradient of the model and "
                "of the other losses. Use ones that have it, or give the loss to the rows."
            )
        # In a balanced design, a group's intercept and slope would seem to share no rows.
        uneven: Callable = partial(np.random.default_rng(0).uniform, 0.5, 1.5)
        probed = plain.each(
            lambda x: x if x.remote else x.on_sample(x.rows.times(uneven(x.rows.size)))
        )
        found = group_losses(
            graph, self.structure, on_groups, lambda x: probed.energy(x)[1], self.nearby[0]
        )
        return replace(problem, target=replace(target, groups=found))

    def _check_solver(self) -> None:
        request, lacking = self.request, quoted(self.without_gradient)
        if lacking and request.gradient == "reparameterization":
            raise GVIError(
                f"There is no gradient for {lacking}, which gradient='reparameterization' needs. "
                "Use gradient='score' or 'auto'."
            )
        if request.solver == "deterministic" and self.by_score:
            raise GVIError(
                "solver='deterministic' cannot use the score gradient, which is noisy, and "
                f"{lacking or 'gradient=score'} calls for it. Leave out solver, or use a loss that "
                "has a gradient."
            )
        if self.has_one_start and request.starts not in ("auto", 1):
            raise GVIError(
                "A network, or a loss with no gradient, is fitted from one start. Omit starts, "
                "and compare fits from several seeds or values of start."
            )

    def _has_steps(self, name: str) -> bool:
        """Say whether a variable enters a loss only through steps, and so gets no slope from it."""
        # A robust loss may be flat at the start, so its likelihood is asked instead.
        is_custom = isinstance(self.target.losses[name], CustomLoss)
        scored = (self.target if is_custom else self.plain).data[name]
        slots = [self.graph.layout[x] for x in scored.term.variables_in_steps]
        if not slots or not scored.term.differentiable:
            return False
        # In large units, a link may be saturated anywhere but at the start.
        thetas = np.vstack([self.graph.with_start_state(self.nearby), self.graph.start])
        slopes = scored.total(thetas)[1]
        return any(not slopes[:, x.columns].any() for x in slots if not x.discrete)

    def _check_start(self, bounded: list[str]) -> None:
        """The rows of the ``bounded`` variables that are far out will not count."""
        graph, plain = self.graph, self.plain
        start = graph.start[None, : graph.layout.size]
        if np.isfinite(plain.energy(start, gradient=False)[0]).all() and np.isfinite(start).all():
            return
        data = (plain.data[name] for name in bounded)
        plain = plain.with_data(x.without(far_rows(x.observation)).without_vast() for x in data)
        if bounded and np.isfinite(np.c_[plain.energy(start, gradient=False)[0], start]).all():
            return
        broken = [x.name for x in graph.layout if not np.isfinite(graph.start[x.columns]).all()]
        raise GVIError(
            f"The log density of {quoted(broken or self.culprits(plain, graph.start[None]))} is "
            "not finite at the start. Look for NaN or infinity in the predictors and for data "
            "outside the likelihood's support, or pass a valid start= or initval."
        )


def _prior_names(graph: ModelGraph, labels: Mapping[str, str]) -> list[str]:
    return [*graph.free, *(name for name, x in labels.items() if x == "prior")]


def _without_gradient(target: Target) -> list[str]:
    terms = {name: x.term for name, x in target.data.items()} | {"the prior": target.prior}
    lacking = []
    for name, term in terms.items():
        if "differentiable" not in vars(term):  # Building its gradient takes a while.
            check_time()
        lacking += [name] * (not term.differentiable)
    return lacking


def _routed(structure: Structure, solver: str, size: int) -> Structure:
    """Let ``solver`` overrule the graph on whether the model is trained as a network."""
    if solver == "deterministic":
        return replace(structure, is_network=False, has_inducing_points=False)
    if solver == "stochastic" and size > CHEAP_DENSE and not structure.effects:
        return replace(structure, is_network=True)
    return structure
