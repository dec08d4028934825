"""Say that a fit has broken down or has a rival, by the labels of the rows and the parameters."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pymc_gvi.graph.labels import by_group, by_row
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.locate.outliers.explanations import Explanation
from pymc_gvi.inference.locate.outliers.rows import NEAR, Rows
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.verdict import Finding

#: The most labels that a message lists.
MOST_LABELS = 10
#: Why a rival is one.
TIED = "which explains the data about as well or better"
UNREACHED = "which explains the data better, but the loss does not stay near it"


@dataclass(frozen=True, eq=False)
class Reference:
    """The explanation that a robust fit is held against.

    Attributes
    ----------
    holds_at
        If the search saw the fit leave it, the lowest power at which it stays, or infinity.
    findings
        What else the search found.
    """

    explanation: Explanation
    holds_at: float | None = None
    findings: tuple[Finding, ...] = ()

    def against(self, graph: ModelGraph, mean: np.ndarray) -> Iterable[Finding]:
        """Return the first finding of each kind, for draws that have this mean."""
        found = [*self._breakdown(graph, mean), *self.findings]
        return {x.kind: x for x in reversed(found)}.values()

    def _breakdown(self, graph: ModelGraph, mean: np.ndarray) -> Iterator[Finding]:
        """Say so, if outliers have drawn away the draws that have this mean."""
        explanation = self.explanation
        if not (is_taken := explanation.taken_in(mean)).any():
            return
        now = Explanation.of(explanation.rows, explanation.q.at(mean), mean[None])
        if self.holds_at in (None, np.inf) and now.taken_in(explanation.q.mean).any():
            # The draws have traded these outliers for others, and a higher power is no remedy.
            yield rival(graph, now, explanation, UNREACHED)
            return
        loss = next(part.loss for part, x in explanation.rows.split(is_taken) if x.any())
        label, size, change = largest_gap(graph, explanation.q, mean)
        remedy = f"Use a higher {loss.power_field}, or leave them out."
        if self.holds_at == np.inf:
            remedy = f"No {loss.power_field} holds. Leave them out, or add a term for them."
        elif self.holds_at:
            name = type(loss).__name__
            remedy = f"{name}({self.holds_at:g}) holds, and {name}('auto') finds that by itself."
        yield Finding(
            "breakdown",
            f"The fit has broken down: outliers have moved {label!r} by {size:.0f} sds, {change}. "
            f"They are {_named(graph, explanation.rows, is_taken)}, which lie far from the fit to "
            "the others.",
            remedy,
            label,
            size,
        )


def rival(graph: ModelGraph, best: Explanation, other: Explanation, why: str = TIED) -> Finding:
    label, size, change = largest_gap(graph, best.q, other.q.mean)
    here, there = best.distances >= NEAR, other.distances >= NEAR
    return Finding(
        "rival",
        f"There is a rival fit, {why}. This fit discounts "
        f"{_named(graph, best.rows, here & ~there)} that the rival keeps, and the rival discounts "
        f"{_named(graph, best.rows, there & ~here)} that this one keeps. That moves {label!r} by "
        f"{size:.0f} sds, {change}.",
        "Decide from what you know of the data which are wrong, and leave those out or pass a "
        "start= near the right fit.",
        label,
        size,
    )


def lower_optimum(graph: ModelGraph, best: Explanation, lower: Gaussian, gap: float) -> Finding:
    label, _, change = largest_gap(graph, best.q, lower.mean)
    return Finding(
        "lower_optimum",
        f"The objective is lower by {gap:.3g} at an optimum that goes through "
        f"{_named(graph, best.rows, best.taken_in(lower.mean))}, and moves {label!r} {change}. It "
        "was passed over, since they lie far from the fit to the others.",
        variable=label,
        size=gap,
    )


def _named(graph: ModelGraph, rows: Rows, is_chosen: np.ndarray) -> str:
    unit, phrases = "group" if rows.are_groups else "row", []
    groups = {x.name: (*x.keys, *x.groups.names) for x in rows.target.groups}
    for part, chosen in ((part, x) for part, x in rows.split(is_chosen) if x.any()):
        count, marks = int(chosen.sum()), np.zeros(part.term.shape, dtype=bool)
        marks[part.rows] = chosen.reshape(part.shape)
        phrase = f"{count} {unit}{'s' * (count > 1)} of {part.name!r}"
        if part.name in groups:
            array = by_group(graph, groups[part.name], marks)
        elif part.robust.remote:
            phrases.append(f"{phrase} in a sample of {len(part.rows)}")
            continue
        else:
            array = by_row(graph, {part.name: marks})[part.name]
        axes = [array[dim].to_index() for dim in array.dims]
        places = np.argwhere(marks)[:MOST_LABELS]
        labels = ["/".join(str(x[i]) for x, i in zip(axes, place, strict=True)) for place in places]
        more = f" and {marks.sum() - len(labels)} more" * (int(marks.sum()) > len(labels))
        sampled = f" in a sample of {len(part.rows)}" * (part.plain.sample is not None)
        phrases.append(f"{phrase}{sampled} ({', '.join(labels)}{more})")
    return " and ".join(phrases) or f"no {unit}s"


def largest_gap(graph: ModelGraph, q: Gaussian, mean: np.ndarray) -> tuple[str, float, str]:
    """Return the coordinate that has moved most, its move in sds, and its two values in words."""
    gaps = np.abs(mean - q.mean) / q.sd
    column = int(gaps.argmax())
    slot = graph.layout[graph.layout.name_at(column)]
    thetas = np.stack([q.mean, mean])
    values = graph.evaluate([graph.constrained[slot.name]], thetas)[0].reshape(2, -1)
    if values.shape[1] != slot.size:
        return slot.name, gaps[column], "on the unconstrained scale"
    before, after = values[:, column - slot.start]
    return graph.label_at(column), gaps[column], f"from {before:.3g} to {after:.3g}"
