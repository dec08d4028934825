"""A loss on whole groups, each scored as one study of a meta-analysis.

If a group's rows put its effect at m with variance V, integrating the effect out leaves the factor
``N(m | mean, S + V)`` in the posterior. That factor is divided out, and the loss of m under the
same Normal takes its place. A loss on the effects' own density would have no minimum.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.observation import Observation
from pymc_gvi.graph.prior import prior_term
from pymc_gvi.graph.structure.coupling import Gradient as Slopes
from pymc_gvi.graph.structure.groups import Groups, effect_behind, find_groups
from pymc_gvi.graph.structure.roles import Structure
from pymc_gvi.graph.term import Term
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.inference.objective.studies import Evidence, check_size, measure
from pymc_gvi.losses import Loss
from pymc_gvi.losses.log import LogLoss

#: A group whose squared distance from the population, in sds, is past this plus twice its number
#: of effects is shrunk less and less, down to this share of the usual pull.
ODD, LEAST_PULL = 12, 1e-4


@dataclass(frozen=True, eq=False)
class GroupLoss:
    """The loss of some groups. It counts once it is anchored, near a fit of the rest.

    Attributes
    ----------
    keys
        The names that the user gave. The first stands for all.
    rest
        The part of the energy that has no weight.
    slack
        The factor by which that widens the prior sd of each effect, as odd as it is at the anchor.
    """

    keys: tuple[str, ...]
    loss: Loss
    graph: ModelGraph
    groups: Groups
    prior: Term
    weight: float
    rest: Term | None = None
    slack: Variable | None = None

    @property
    def name(self) -> str:
        return self.keys[0]

    def anchored(
        self, gradient: Callable, centre: np.ndarray, sd: np.ndarray
    ) -> tuple["GroupLoss", Scored]:
        """Measure the groups' estimates, by the ``gradient`` of the energy without this loss.

        They are returned too, as the data of the loss.
        """
        graph = self.graph

        def of_rows(thetas: np.ndarray) -> np.ndarray:
            return gradient(thetas) - self.prior.total(graph.with_start_state(thetas))[1]

        evidence = measure(graph, self.groups, of_rows, centre, sd)
        anchor = graph.with_start_state(centre[None])[0]
        study, rest, slack = self._graphs(evidence, anchor)
        studies = replace(Scored.of(study, self.loss), weight=self.weight)
        term = Term({"loss": rest}, graph.layout, anchor, "numpy")
        return replace(self, rest=term, slack=slack), studies

    def slack_of(self, slot: Slot) -> Variable:
        """Return the slack in the shape of one of the effects."""
        assert self.slack is not None
        columns = self.groups.columns.ravel()
        own = np.flatnonzero((slot.start <= columns) & (columns < slot.start + slot.size))
        return self.slack.ravel()[own[np.argsort(columns[own])].reshape(slot.shape)]

    def _graphs(
        self, evidence: Evidence, anchor: np.ndarray
    ) -> tuple[Observation, Variable, Variable]:
        groups, layout, k = self.groups, self.graph.layout, self.groups.columns.shape[1]
        # With the groups on the last axis, NumPy's inner loops are long.
        of_prior = groups.scale, groups.root, groups.mean, groups.effects
        scale, own_root, prior_mean, effects = (pt.moveaxis(x, 0, -1) for x in of_prior)
        within, pooled = (pt.moveaxis(x, 0, -1) for x in (evidence.covariances, evidence.pooled))
        mean, growth = (scale * prior_mean).sum(axis=1), np.zeros(1)
        for slot in layout.continuous:
            change = slot.input.ravel() - evidence.centre[slot.columns]
            if (drift := evidence.drift[..., slot.columns].swapaxes(0, 1)).any():
                mean -= pt.dot(drift.reshape(-1, slot.size), change).reshape(drift.shape[:2])
            if (slopes := evidence.growth[:, slot.columns]).any():
                growth = growth + pt.dot(slopes, change)
        root = (scale[:, :, None] * own_root).sum(axis=1)
        between, within = (root[:, None] * root).sum(axis=2), within * pt.exp(growth)

        gaps, cov = evidence.estimates.T - mean, between + within
        oddness = (_standardised(cov, gaps, k)[0] / (ODD + 2 * k)) ** 4
        share = oddness / (1 + LEAST_PULL * oddness)
        # It must not shrink with the population's scale, or an odd group would be dragged to
        # where the Normal that stands for its rows no longer holds.
        loose = between + share * (between + pooled)
        seen = (scale * (effects - prior_mean)).sum(axis=1)
        rest = pt.add(*_standardised(loose, seen, k)) - pt.add(*_standardised(between, seen, k))
        rest -= pt.add(*_standardised(loose + within, gaps, k))
        ratios = pt.diagonal(pooled) / pt.diagonal(root) ** 2
        slack = pt.sqrt(1 + self.graph.observe([share], evidence.centre)[0][:, None] * (1 + ratios))

        if k == 1:
            data, rv = evidence.estimates[:, 0], pm.Normal.dist(mean[0], pt.sqrt(cov[0, 0]))
        else:
            data, rv = evidence.estimates, pm.MvNormal.dist(mean.T, cov.T)
        value = pt.tensor(dtype="float64", shape=data.shape)
        study = Observation(self.name, rv, value, data, pm.logp(rv, value), layout, anchor)
        study = replace(study, weights=RowWeights.even(len(data)), is_tailored=False)
        return study, rest.sum() / 2, slack


def group_losses(
    graph: ModelGraph,
    structure: Structure,
    losses: Mapping[str, Loss],
    gradient: Slopes,
    theta: np.ndarray,
) -> tuple[GroupLoss, ...]:
    """Return the losses of the named effects, those with the most groups first."""
    found: list[tuple[tuple[str, ...], Loss, Groups]] = []
    for key, loss in losses.items():
        name = effect_behind(graph, structure, key)
        if any(name in x.names for _, _, x in found):
            raise GVIError(f"loss names the effect {name!r} twice. Give it one loss.")
        groups = find_groups(graph, name, gradient, theta)
        for i, (keys, other_loss, other) in enumerate(found):
            if joined := other.joined(groups):
                if other_loss != loss:
                    raise GVIError(
                        f"{quoted((*keys, key))} are effects of the same groups, which are "
                        "discounted as a whole. Give them the same loss."
                    )
                found[i] = (*keys, key), loss, joined
                break
        else:
            found.append(((key,), loss, groups))
    result = []
    for keys, loss, groups in sorted(found, key=lambda x: -len(x[2].columns)):
        check_size(graph, groups)
        prior = prior_term(graph, groups.names, "numpy")
        result.append(GroupLoss(keys, loss, graph, groups, prior, loss.first_weight))
    return tuple(x for x in result if x.loss != LogLoss())


def _standardised(cov: Variable, gaps: Variable, k: int) -> tuple[Variable, Variable]:
    """Return each group's squared distance and log determinant, by eliminating its k terms."""
    distance, log_size = gaps[0] ** 2 / (pivot := cov[0, 0]), pt.log(pivot)
    if k == 1:
        return distance, log_size
    slopes = (column := cov[1:, 0]) / pivot
    more = _standardised(cov[1:, 1:] - slopes[:, None] * column, gaps[1:] - slopes * gaps[0], k - 1)
    return distance + more[0], log_size + more[1]
