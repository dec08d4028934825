"""Each row beside what the fit expects of it."""

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gvi.graph.labels import by_row, entry_labels
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.times import as_times
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.reports.page import number
from pymc_gvi.workflow.reports.predictors import predictors_of

DISCOUNTED = ["variable", "label", "observed", "expected", "weight"]
#: The most rows of a variable that are drawn, the most variables, and the predictors listed.
MOST_DRAWN, MOST_VARIABLES, MOST_PREDICTORS = 2000, 4, 8


@fit_settings()
def row_tables(
    fitted: Fitted, fit: Fit | None, thetas: np.ndarray
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Return the discounted rows and groups, and by variable the rows that are drawn."""
    groups, discounted, drawn = fitted.groups, [], dict[str, pd.DataFrame]()
    observations = {name: x.observation for name, x in fit.target.data.items()} if fit else {}
    for group in fit.target.groups if fit else ():
        observations |= dict.fromkeys(group.keys, observations[group.name])
    counted = groups.get("observation_weights", xr.Dataset())
    if fit and not fitted.saved:  # Another method counts every row in full.
        shapes = {name: fit.data[name].term.shape or 1 for name in fit.graph.observations}
        counted = by_row(fit.graph, {name: np.ones(shape) for name, shape in shapes.items()})
    for key, weights in counted.items():
        name, flat = str(key), weights.to_numpy().ravel()
        far = fitted.far_rows(name)
        if observation := observations.get(name):
            count = int(np.clip(1e7 // (observation.data.size + 1), 20, 500))
            data = np.asarray(observation.data)
            draws = observation.replicated(thetas[:: -(-len(thetas) // count)])
        else:
            data = np.asarray(groups["observed_data"].get(name, np.full(weights.shape, np.nan)))
            draws = data[None] * np.nan
        expected = np.atleast_1d(draws.mean(axis=0))
        expected[far] = np.nan
        cells = [x.reshape(len(flat), -1) for x in (data, expected)] if flat.size else []
        if (low := np.flatnonzero(flat < LOW_WEIGHT)).size:
            labels = entry_labels(weights)
            found = [
                (name, labels[i][len(name) + 1 : -1], *(_cell(x[i]) for x in cells), flat[i])
                for i in low
            ]
            discounted.append(table := pd.DataFrame(found, columns=DISCOUNTED))
            if fit and name in fit.graph.observations:
                beside = predictors_of(fit.graph, name).iloc[:, :MOST_PREDICTORS]
                places = np.unravel_index(low, weights.shape)[0]
                for column, x in beside.items():
                    table[f"{column} " if column in table else str(column)] = x.to_numpy()[places]
        if data.size == len(flat) > 1 and np.isfinite(data).all() and len(drawn) < MOST_VARIABLES:
            rows = fitted.weights(name, len(data)).without(far)
            entries = np.arange(data.size).reshape(data.shape)[rows.written_out()].ravel()
            drawn[name] = _to_draw(weights, entries, data.ravel(), draws.reshape(len(draws), -1))
    table = pd.concat(discounted) if discounted else pd.DataFrame(columns=DISCOUNTED)
    return table.sort_values("weight", kind="stable", ignore_index=True), drawn


def _to_draw(
    weights: xr.DataArray, entries: np.ndarray, data: np.ndarray, draws: np.ndarray
) -> pd.DataFrame:
    """Put the rows along their time, or else along their predictions."""
    rng, dim = np.random.default_rng(0), str(weights.dims[0])
    chosen = rng.permutation(entries)[:MOST_DRAWN]
    data, draws = data[chosen], draws[:, chosen]
    table = pd.DataFrame({"observed": data, "weight": weights.to_numpy().ravel()[chosen]})
    index = pd.Index(chosen, name="row")
    if np.isfinite(draws).all():
        table["low"], table["high"] = np.quantile(draws, [0.05, 0.95], axis=0)
        # A count's rank lies anywhere among its ties.
        ties = (draws == data).mean(axis=0)
        table["rank"] = (draws < data).mean(axis=0) + rng.random(len(data)) * ties
        order = draws.mean(axis=0).argsort().argsort()
        index = pd.Index(order, name="rows, in the order of their predictions")
    if weights.ndim == 1 and (times := as_times(dim, weights[dim].to_index())) is not None:
        index = times[chosen].rename("date" if dim == "__obs__" else dim)
    return table.set_axis(index).sort_index()


def _cell(values: np.ndarray) -> float | str:
    return float(values[0]) if len(values) == 1 else ", ".join(number(float(x)) for x in values)
