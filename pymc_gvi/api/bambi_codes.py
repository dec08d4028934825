"""Build a Bambi model again, so that codes have no say in its default priors or its centring."""

from collections.abc import Iterator
from copy import copy, deepcopy
from typing import Any

import numpy as np
import pymc as pm

from pymc_gvi.compat import bambi_components, bambi_response
from pymc_gvi.errors import import_extra
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.observation import FarRows
from pymc_gvi.spreads import are_far


def as_given(model: Any) -> Any:
    """Return the user's own model, if this is a copy that :func:`without_codes` made."""
    return getattr(model, "_with_codes", model)


def without_codes(model: Any) -> Any:
    """Return a copy whose predictors have their mean in the place of each code, if there are any.

    Priors that the user set stay as they are, and so does the user's model.
    """
    marks = _marks(model := as_given(model))
    y = np.squeeze(bambi_response(model).data)
    is_coded = np.any([np.zeros(len(y), bool), *(x.any(axis=1) for x in marks.values())], axis=0)
    is_odd = are_far(y[:, None])[:, 0] if y.ndim == 1 and y.dtype.kind in "if" else False
    if (is_kept := ~(is_coded | is_odd)).all() or not is_kept.any():
        return model
    new = _copied(model)
    own = {name: term.data for name, term in _terms(new)}
    for _, term in _terms(new):
        _keep_rows(term, is_kept)
    if new.auto_scale:
        scaler = import_extra("bambi.priors", "bambi").PriorScaler(new)
        if y.ndim == 1 and scaler.response_std == np.std(bambi_response(model).data):
            scaler.response_mean, scaler.response_std = y[is_kept].mean(), y[is_kept].std()
        scaler.scale()
    for (name, term), (_, given) in zip(_terms(new), _terms(model), strict=True):
        if hasattr(term, "predictor"):
            term.term = given.term
        elif name in marks:
            term.data = np.where(marks[name].reshape(own[name].shape), term.data.mean(0), own[name])
        else:
            term.data = own[name]
    new._with_codes = model
    with pm.Model(model=None):  # or it would join any model whose context is open
        new.build()
    return new


def far_rows_of(model: Any, graph: ModelGraph) -> dict[str, FarRows]:
    """Return the rows whose codes were filled in, which must not count."""
    if as_given(model) is model or not (marks := _marks(as_given(model))):
        return {}
    index = np.flatnonzero(np.any([x.any(axis=1) for x in marks.values()], axis=0))
    aliases = {name: term.alias or name for name, term in _terms(model)}
    starts = {slot.name: slot.start for slot in graph.layout}
    columns = tuple(starts.get(aliases[name], -1) for name in marks)
    return {rv.name: FarRows(index, columns, tuple(marks)) for rv in graph.observed}


def _terms(model: Any) -> Iterator[tuple[str, Any]]:
    for part in getattr(model, bambi_components(model)).values():
        if hasattr(part, "terms"):
            yield from ((x.name, x) for x in part.common_terms.values())
            yield from ((x.name, x) for x in part.group_specific_terms.values())


def _marks(model: Any) -> dict[str, np.ndarray]:
    """Mark the far entries of each term that has some."""
    tables = {name: getattr(term, "predictor", term.data) for name, term in _terms(model)}
    marks = {name: are_far(np.reshape(x, (len(x), -1)).astype(float)) for name, x in tables.items()}
    return {name: x for name, x in marks.items() if x.any()}


def _copied(model: Any) -> Any:
    """Copy a model down to its terms and priors. A deep copy would fail on its formula's scope."""

    def with_own_prior(part: Any) -> Any:
        new = copy(part)
        if getattr(getattr(part, "prior", None), "auto_scale", False):
            new.prior = deepcopy(part.prior)
        return new

    new, name = copy(model), bambi_components(model)
    setattr(new, name, {key: with_own_prior(x) for key, x in getattr(model, name).items()})
    for part in getattr(new, name).values():
        part.spec = new
        if hasattr(part, "terms"):
            part.terms = {key: with_own_prior(x) for key, x in part.terms.items()}
    return new


def _keep_rows(term: Any, is_kept: np.ndarray) -> None:
    if hasattr(term, "predictor"):
        term.term = copy(term.term)
        term.term.expr = copy(term.term.expr)
        term.term.expr.data = term.term.expr.data[is_kept]
    else:
        term.data = term.data[is_kept]
