"""Check the user's choices against the model, and spell them out variable by variable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph import Variable

from pymc_gvi.divergences import KL, Divergence, Doubt
from pymc_gvi.divergences.block import BlockPrior
from pymc_gvi.divergences.doubt import mixture
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import Prior
from pymc_gvi.graph.structure.roles import Structure, is_hard_constraint
from pymc_gvi.inference.request import DivergenceChoice, LossChoice, Request
from pymc_gvi.losses import LogLoss, Loss


@dataclass(frozen=True)
class Block:
    """Variables whose marginal has a divergence of its own, in place of KL."""

    divergence: Divergence
    prior: BlockPrior
    index: np.ndarray

    @property
    def names(self) -> list[str]:
        return self.prior.joint.names


def label_potentials(graph: ModelGraph, request: Request) -> dict[str, str]:
    """Say of every Potential whether it is prior or data."""
    labels = request.potentials
    if labels is not None and not isinstance(labels, Mapping):
        raise GVIError(f"potentials must be a dict of 'prior' or 'data' by name, got {labels!r}.")
    given, names = dict(labels or {}), list(graph.potentials)
    if unknown := [name for name in given if name not in names]:
        raise GVIError(
            f"potentials names {quoted(unknown)}, but the model's Potentials are "
            f"{quoted(names) or 'none'}."
        )
    if wrong := [name for name, label in given.items() if label not in ("prior", "data")]:
        raise GVIError(f"The Potentials {quoted(wrong)} must be labelled 'prior' or 'data'.")
    for name, potential in graph.potentials.items():
        if is_hard_constraint(potential):
            raise GVIError(
                f"The Potential {name!r} is a hard constraint, and q, which is smooth, cannot stay "
                "inside it. Build the constraint into the variable with a transform (ordered, "
                "interval) or pm.Truncated, soften it, or use pm.sample."
            )
    if (missing := [name for name in names if name not in given]) and not request.is_bayes:
        raise GVIError(
            f"Nothing in the model says whether the Potential {quoted(missing)} is prior or data, "
            "and this loss or divergence treats the two differently. Pass potentials="
            f"{dict.fromkeys(missing, 'prior')}, or 'data', which keeps the log loss."
        )
    return {name: given.get(name, "prior") for name in names}


def losses_by_name(
    graph: ModelGraph, loss: LossChoice, labels: Mapping[str, str]
) -> dict[str, Loss]:
    """Return the loss of each observed variable, and of each Potential that is data."""
    observed = list(graph.observations)
    potentials = [name for name, label in labels.items() if label == "data"]
    if isinstance(loss, Loss):
        if not observed and not isinstance(loss, LogLoss):
            raise GVIError(
                f"The model has no observed variable for {loss!r} to score, and a Potential keeps "
                "the log loss. Write the likelihood as a pm.CustomDist with observed=."
            )
        kept = loss if isinstance(loss, LogLoss) else LogLoss()
        return dict.fromkeys(observed, loss) | dict.fromkeys(potentials, kept)

    losses: dict[str, Loss] = dict.fromkeys(observed + potentials, LogLoss())
    for key, choice in loss.items():
        if (name := getattr(key, "name", key)) in _effect_names(graph):
            continue
        if (name := graph.observed_name(name)) not in losses:
            raise GVIError(
                f"loss names {getattr(key, 'name', key)!r}, which is not observed. Name a group "
                f"effect, or one of the observed variables: {quoted(observed) or 'none'}."
            )
        if name in potentials and not isinstance(choice, LogLoss):
            raise GVIError(
                f"The Potential {name!r} has no density to integrate, so it keeps LogLoss(). "
                "Write it as a pm.CustomDist with observed= to give it another loss."
            )
        losses[name] = choice
    return losses


def at_powers(loss: LossChoice, powers: Mapping[str, float]) -> LossChoice:
    """Put the power of its variable, if that is listed, in the place of each ``"auto"``."""

    def settled(choice: Loss, *names: str) -> Loss:
        found = [powers[name] for name in names if name in powers]
        return choice.at_power(max(found)) if choice.chooses_power and found else choice

    if isinstance(loss, Loss):
        return settled(loss, *powers)
    names = {key: getattr(key, "name", key) for key in loss}
    return {key: settled(loss[key], name, f"{name}_observed") for key, name in names.items()}


def effect_losses(graph: ModelGraph, loss: LossChoice) -> dict[str, Loss]:
    """Return the losses that are given to group effects."""
    named = {} if isinstance(loss, Loss) else {getattr(k, "name", k): x for k, x in loss.items()}
    return {name: x for name, x in named.items() if name in _effect_names(graph)}


def _effect_names(graph: ModelGraph) -> set[str]:
    """Return what may be a group effect. A response with missing values is a Deterministic too."""
    names = {*graph.free, *(x.name for x in graph.model.deterministics)}
    return {name for name in names if f"{name}_observed" not in graph.observations}


def divergence_blocks(
    graph: ModelGraph, structure: Structure, divergence: DivergenceChoice, labels: Mapping[str, str]
) -> list[Block]:
    """Return the blocks that do not have plain KL. A bare KL, of any weight, needs none."""
    plan = _by_variables(graph, structure, divergence)
    potentials = [name for name, label in labels.items() if label == "prior"]
    own = {names: choice for names, choice in plan.items() if not isinstance(choice, Doubt)}
    blocks = [_block(graph, structure, names, x, potentials) for names, x in own.items()]
    _check_defined(blocks)
    return blocks


def doubted_priors(
    graph: ModelGraph, structure: Structure, divergence: DivergenceChoice
) -> dict[str, tuple[Variable, Variable]]:
    """Return the two parts of the mixture that stands for each doubted prior."""
    chances: dict[str, np.ndarray] = {}
    for names, choice in _by_variables(graph, structure, divergence).items():
        if isinstance(choice, Doubt):
            for name, entry in (_entry(graph, x) for x in names):
                own = chances.setdefault(name, np.zeros(graph.layout[name].shape))
                own.flat[entry] = choice.chance
    flat = [name for name in chances if Prior(graph, [name]).improper]
    if effects := [x for x in chances if x in structure.pooled and structure.involves[x]]:
        raise GVIError(
            f"The prior of {quoted(effects)} is learnt from other variables, so Doubt belongs on "
            "those. To let single groups stray, give the effect a loss, such as BetaLoss()."
        )
    if flat and not isinstance(divergence, Doubt):
        raise GVIError(f"The prior of {quoted(flat)} is flat, so there is nothing to doubt.")
    proper = (name for name in chances if name not in flat)
    return {x: mixture(graph, x, chances[x], bool(structure.involves[x])) for x in proper}


def _entry(graph: ModelGraph, label: str) -> tuple[str, Any]:
    """Return the variable that a name or a label such as ``b[age]`` stands for, and the place."""
    for slot in graph.layout.continuous:
        if label == slot.name:
            return label, slice(None)
        if isinstance(label, str) and label.startswith(f"{slot.name}["):
            labels = [graph.label_at(slot.start + i) for i in range(slot.size)]
            if label in labels:
                return slot.name, labels.index(label)
    return "", None


def _by_variables(
    graph: ModelGraph, structure: Structure, divergence: DivergenceChoice
) -> dict[tuple[str, ...], Divergence]:
    if isinstance(divergence, KL):
        return {}
    continuous = [slot.name for slot in graph.layout.continuous]
    if isinstance(divergence, Divergence):
        kept = structure.pooled if isinstance(divergence, Doubt) else structure.effects
        top_level = tuple(name for name in continuous if name not in kept)
        if not top_level:
            raise GVIError(f"{divergence!r} needs a continuous top-level variable. Use KL().")
        divergence = {top_level: divergence}

    plan: dict[tuple[str, ...], Divergence] = {}
    for key, choice in divergence.items():
        names = tuple(getattr(x, "name", x) for x in (key if isinstance(key, tuple) else (key,)))
        takes_entries = isinstance(choice, Doubt) or choice == KL()
        owners = [_entry(graph, x)[0] if takes_entries else x for x in names]
        if unknown := [x for x, name in zip(names, owners, strict=True) if name not in continuous]:
            raise GVIError(
                f"divergence names {quoted(unknown)}, but the continuous free variables are "
                f"{quoted(continuous)}. Doubt also takes one entry of those, as in 'b[age]'."
            )
        named = [name for block in (*plan, names) for name in block]
        named += {_entry(graph, x)[0] for x in named if x not in continuous}
        if twice := sorted({name for name in named if named.count(name) > 1}):
            raise GVIError(f"divergence names {quoted(twice)} twice. Give each variable one.")
        plan[names] = choice
    return {names: choice for names, choice in plan.items() if names and choice != KL()}


def _block(
    graph: ModelGraph,
    structure: Structure,
    names: tuple[str, ...],
    divergence: Divergence,
    potentials: Sequence[str],
) -> Block:
    potentials = [name for name in potentials if structure.involves[name] & set(names)]
    groups = [{name} for name in names]
    for name in (*names, *potentials):
        if outside := sorted(structure.involves[name] - set(names)):
            raise GVIError(
                f"The prior of {name!r} involves {quoted(outside)}, and a block of {divergence!r} "
                f"must hold its own parents. Use the key {(*names, *outside)!r}, or leave "
                "group effects out, so that they keep KL."
            )
        linked = structure.involves[name] | {name}
        merged = set().union(*(group for group in groups if group & linked))
        groups = [group for group in groups if not group & linked] + [merged]
    parts = []
    for group in sorted(groups, key=lambda group: min(map(names.index, group))):
        own = [name for name in potentials if structure.involves[name] & group]
        parts.append(Prior(graph, [name for name in names if name in group], own))
    order = [name for part in parts for name in part.names]
    joint = Prior(graph, order, potentials) if parts[1:] else parts[0]
    return Block(divergence, BlockPrior(joint, parts), graph.layout.indices(order))


def _check_defined(blocks: Sequence[Block]) -> None:
    reasons, working = [], {}
    for block in blocks:
        divergence, kept = block.divergence, []
        for factor in block.prior.factors:
            is_proper = not factor.prior.improper or not divergence.needs_proper_prior
            if reason := divergence.objection(factor) if is_proper else "is improper":
                names = quoted(factor.prior.names)
                reasons.append(f"{divergence!r} is undefined for {names}: its prior {reason}.")
            else:
                kept += factor.prior.names
        if kept:
            working[tuple(kept) if kept[1:] else kept[0]] = divergence
    if reasons:
        remedy = f"divergence={working!r}, where the rest keep KL" if working else "divergence=KL()"
        raise GVIError(f"{' '.join(reasons)} Change the prior, or use {remedy}.")
    for block in blocks:
        if block.prior.size > (block.divergence.max_size or np.inf):
            raise GVIError(
                f"{block.divergence!r} degenerates beyond {block.divergence.max_size} coordinates, "
                f"and {quoted(block.names)} have {block.prior.size}. Name fewer variables in a "
                "dict, or use Renyi or GammaDivergence, which hold in any dimension."
            )
