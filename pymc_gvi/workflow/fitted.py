"""A fit that comes back, by any method, with the model that it is said to belong to."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import RandomState

from pymc_gvi.api.bambi_codes import as_given, without_codes
from pymc_gvi.api.bambi_models import in_pymc_terms, is_bambi
from pymc_gvi.api.drawing import drawn
from pymc_gvi.api.reading import problem_of
from pymc_gvi.api.storage import record
from pymc_gvi.api.storage.restoring import restore_fit
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.conjugate.draws import EXACT
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.table import learnt_from, with_row_labels
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.draw.sandwich import DRAWS
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.partitioned import Partitioned, head_model
from pymc_gvi.inference.request import Request
from pymc_gvi.inference.run import solved
from pymc_gvi.workflow.draws import posterior_of, stacked, template
from pymc_gvi.workflow.new_data import as_text, dims_of

#: The choices that may hold code.
CODE = ("loss", "divergence", "family")


class Fitted:
    """Reads ArviZ data in the terms of the PyMC model, and checks the two against each other.

    Parameters
    ----------
    model
        By default the model in context, if there is one.
    **choices
        A loss, divergence or family that holds code, as for :func:`~pymc_gvi.restore`.
    """

    def __init__(self, idata: ArviZData, model: Any = None, **choices: Any) -> None:
        self._source, self._choices = model, choices
        #: The draws as they were handed in, which for a Bambi model are in its own terms.
        self.reported = posterior_of(idata)
        is_ours = self.reported.attrs.get("inference_library") == "pymc_gvi"
        #: The record of a fit by GVI, or None for a fit by any other method.
        self.saved = record.read(idata) if is_ours or "variational" in from_arviz(idata) else None
        if is_bambi(model):
            skips_codes = self.saved and self.saved.settings["skips_codes"]
            model = without_codes(model) if skips_codes else as_given(model)
        self.bambi = model if is_bambi(model) else None
        is_remote = isinstance(model, Partitioned)
        self.idata, self.model = in_pymc_terms(idata, head_model(model) if is_remote else model)
        self.groups, self.posterior = from_arviz(self.idata), posterior_of(self.idata)
        if unknown := [x for x in choices if x not in CODE]:
            raise GVIError(f"There is no argument {quoted(unknown)}.")

    @property
    def is_calibrated(self) -> bool:
        return "calibrated" in self.posterior.attrs

    @property
    def is_kl(self) -> bool:
        """Whether the fit is a posterior that factorises over the rows."""
        return self.saved is None or self.saved.settings["is_kl"]

    @property
    def is_log_loss(self) -> bool:
        return self.saved is None or self.saved.is_log_loss

    @property
    def is_bayes(self) -> bool:
        """Whether the fit is an ordinary posterior."""
        return self.is_log_loss and self.is_kl and self.fit.request.is_bayes

    @property
    def can_be_restored(self) -> bool:
        lacking = self.saved.lacking if self.saved else ()
        return bool(self.model) and set(lacking) <= set(self._choices)

    @cached_property
    def fit(self) -> Fit:
        """The fit itself. For another method it is a fit of the same posterior, not yet begun."""
        if self.saved:
            fit = restore_fit(self.idata, self._source or self.model, **self._choices)
            return fit.asking(calibrate=False)
        return Fit.first(problem_of(self.bambi or self.model, Request(correct="auto")))

    @cached_property
    def graph(self) -> ModelGraph:
        return ModelGraph(pm.modelcontext(self.model))

    def finished(self, seed: RandomState) -> Fit:
        """Return :attr:`fit`, having made it if the draws came from another method."""
        return self.fit if self.saved else solved(self.fit, seed)

    def weights(self, name: str, size: int) -> RowWeights:
        """Return how the fit counted a variable's ``size`` rows."""
        even = RowWeights.even(size)
        if self.saved is None:
            return even
        if self.saved.settings["row_weight"] is None:  # An earlier format did not keep them.
            known = self.fit.graph.observations if self.can_be_restored else {}
            return known[name].weights if name in known else even
        counts = self.saved.by_variable("row_weight").get(name)
        found = even if counts is None else even.times(counts)
        return replace(found, is_survey=self.saved.settings["is_survey"])

    def far_rows(self, name: str) -> np.ndarray:
        """Return the rows that the fit left out for a code in a predictor."""
        return (self.saved.by_variable("far") if self.saved else {}).get(name, np.arange(0))

    def stored_thetas(self, graph: ModelGraph) -> np.ndarray:
        """Return the stored draws, flat and unconstrained."""
        return graph.unconstrained({name: self.draws_of(name) for name in graph.free})

    def draws_of(self, name: str) -> np.ndarray:
        """Return the draws of a free variable, or refuse if they do not suit the model."""
        if name not in self.posterior:
            raise GVIError(
                f"The posterior has no draws of {name!r}. Pass the model that was fitted, and a "
                "fit that stored all its free variables."
            )
        model, draws = self.graph.model, self.posterior[name]
        if set(dims := dims_of(model, name)) == set(template(draws).dims):
            draws = draws.transpose("chain", "draw", *dims)
        one = template(draws)
        labelled = (x for x in dims if x in one.coords and model.coords.get(x) is not None)
        is_same = all(as_text(model.coords[x]) == as_text(one[x].to_index()) for x in labelled)
        if not is_same or one.shape != self.graph.at_start(model[name]).shape:
            raise GVIError(
                f"The draws of {name!r} have other labels or another shape than in the model. "
                "Pass the model that was fitted, and new groups as coords=."
            )
        return stacked(draws)

    def many_thetas(self) -> np.ndarray:
        """Return enough full draws of the posterior to measure it by, before any calibration."""
        has_chains, sizes = self.posterior.attrs.get("corrected"), self.posterior.sizes
        is_enough = not self.is_calibrated and sizes["chain"] * sizes["draw"] >= DRAWS / 2
        if not self.saved or (has_chains and is_enough):
            return self.stored_thetas(self.fit.graph)
        count = DRAWS if has_chains else int(np.clip(2e7 // self.fit.cost, DRAWS, 10 * DRAWS))
        draws = drawn(self.fit.asking(draws=count, chains=1), np.random.default_rng(0)).draws
        assert draws is not None
        return draws.thetas

    def with_row_labels(self, rows: xr.Dataset) -> xr.Dataset:
        """Use the labels of :func:`observation_weights`, which ArviZ's own groups may lack."""
        if (weights := self.groups.get("observation_weights")) is None:
            return with_row_labels(rows, self.model)
        return rows.assign_coords({x: weights[x] for x in rows.dims if x in weights.coords})

    @property
    def spare_variables(self) -> list[str]:
        """The variables of the posterior that the model knows nothing of."""
        # Transformed values say nothing more, and imputed ones are absent from a model of new rows.
        names = (str(x) for x in self.posterior.data_vars if x not in self.graph.model.named_vars)
        return [name for name in names if not name.endswith(("__", "_unobserved"))]

    @cached_property
    def changed_data(self) -> list[str]:
        """The observed variables and containers for which the fit stored other values."""
        groups, graph, model = self.groups, self.graph, self.graph.model
        held = {"constant_data": {x.name: x for x in model.data_vars}}
        # Of a minibatch model, PyMC stores one batch.
        if self.saved or not graph.batch_size:
            held["observed_data"] = {rv.name: rv for rv in model.observed_RVs}
        return [
            name
            for group, variables in held.items()
            for name, x in variables.items()
            if name in groups.get(group, ()) and not _is_same(groups[group][name], graph.data_of(x))
        ]

    def why_not_its_rows(self) -> str | None:
        """Say why the model's rows cannot be taken for those of the fit, if that is so."""
        if self.saved is None and (spare := self.spare_variables):
            return (
                f"This fit has {quoted(spare)}, which the model lacks. Pass the model that was "
                "fitted, or drop from the posterior what was added to it afterwards."
            )
        if self.changed_data:
            return (
                f"The model's {quoted(self.changed_data)} is not what this fit saw, or is in "
                "another order. Pass the model that was fitted, with its data: after pm.set_data, "
                "set them back."
            )
        observed = self.groups.get("observed_data", ())
        keeps_rows = not self.saved and self.posterior.attrs.get("inference_library") != EXACT
        lacking = [x.name for x in self.graph.observed if x.name not in observed]
        if keeps_rows and lacking:
            return (
                f"The observed_data of this fit lack {quoted(lacking)}. Pass the model that was "
                "fitted, or call pm.compute_log_likelihood if the sampler stores no data. Draws "
                "from a gibbs_model cannot be scored: score the fit by GVI instead."
            )
        return None

    def check_rows(self) -> None:
        if reason := self.why_not_its_rows():
            raise GVIError(reason)

    def check_scaling(self) -> None:
        """Refuse a factory's model that took its centres and scales from other rows."""
        if (rows := learnt_from(self.graph.model)) is None:
            return
        # pm.set_data replaces the rows, but not what was learnt from them.
        stored = self.groups.get("constant_data", xr.Dataset())
        if changed := [x for x in self.changed_data if x != "X" or not _is_same(stored[x], rows)]:
            raise GVIError(
                f"This model was built on another {changed[0]!r} than the fit saw, so it may "
                "centre and scale differently. Pass the model that was fitted, and the new rows as "
                "data: gvi.predict(idata, model, {'X': new_rows})."
            )
        is_earlier = self.saved and not self.saved.settings["is_tailored"]
        if is_earlier and self.can_be_restored and not self.changed_data:
            # Restoring refuses a model that today's factory scales in another way.
            restore_fit(self.idata, self.model, **self._choices)


def _is_same(stored: xr.DataArray, held: np.ndarray) -> bool:
    return np.array_equal(np.atleast_1d(stored), np.atleast_1d(held), equal_nan=True)
