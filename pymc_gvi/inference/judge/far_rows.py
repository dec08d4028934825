"""Say which rows were left out for their predictors, and whether a prior has taken over."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from pymc_gvi.inference.fit import Fit
from pymc_gvi.verdict import Finding

#: A prior holds a coefficient if it has this share of its precision, or moves it by this many sds.
MOST_SHARE, MOST_PULL = 0.5, 1.0


def far_rows(fit: Fit, thetas: np.ndarray) -> Iterator[Finding]:
    graph, is_effect = fit.graph, fit.graph.layout.marks(fit.problem.structure.effects)
    for name, scored in fit.target.data.items():
        if not (far := scored.far) or not far.names:
            continue
        labels = [graph.label_at(x) if x >= 0 else "" for x in far.coefficients]
        words = dict.fromkeys(map(_column, far.names, labels))
        count = len(scored.offered) - len(scored.rows)
        yield Finding(
            "far_rows",
            f"{count} row{'s' * (count > 1)} of {name!r} had a value far beyond all the others, as "
            f"a code for a missing one is, in {', '.join(words)}. Such rows were left out.",
            "Remove codes before you centre the column or build a basis on it. If the values are "
            "real, transform the column, for example with a logarithm.",
            name,
            count,
        )
        columns = [x for x in far.coefficients if x >= 0 and not is_effect[x]]
        for column in () if fit.problem.why_unchecked else _with_confounded(columns, thetas):
            if not is_effect[column] and _is_held(fit, thetas, column):
                yield Finding(
                    "prior_conflict",
                    f"The prior of {(label := graph.label_at(column))!r} holds it, since a "
                    "predictor has little spread once the far rows are left out.",
                    "If you centred or scaled that column with codes in it, do so again without "
                    "them. Otherwise widen the prior.",
                    label,
                )


def _with_confounded(columns: list[int], thetas: np.ndarray) -> np.ndarray:
    """Add the coordinates that these are tied to, as a slope is to an intercept far off centre."""
    standard = stats.zscore(thetas)
    correlations = standard[:, columns].T @ standard / len(thetas)
    return np.flatnonzero((np.abs(correlations) > 0.99).any(axis=0))


def _column(name: str, coefficient: str) -> str:
    if name and coefficient in ("", name):
        return f"the column {name!r}"
    return f"the column{f' of {name!r}' * bool(name)} that {coefficient!r} multiplies"


def _is_held(fit: Fit, thetas: np.ndarray, column: int) -> bool:
    sd, points = thetas[:, column].std(), np.tile(thetas.mean(axis=0), (2, 1))
    points[:, column] += [-sd, sd]
    prior = fit.problem.prior(set(fit.graph.free) - {fit.graph.layout.name_at(column)})
    below, above = sd * prior.total(fit.graph.with_start_state(points))[1][:, column]
    return (above - below) / 2 > MOST_SHARE or abs(above + below) / 2 > MOST_PULL
