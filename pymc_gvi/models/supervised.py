"""What the network and the sparse GP share: checked data, standardising, and the likelihood."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.table import mean_of_rows, model_with_table
from pymc_gvi.inputs import Columns, as_data, row_index
from pymc_gvi.spreads import without_codes

Task: TypeAlias = Literal["regression", "classification"]

#: A target is left out of the standardising beyond this many median absolute deviations.
#: Skewed but clean data reach 20.
FENCE = 30


@dataclass(frozen=True)
class Training:
    """Training rows, and the pieces of a model that follow from them.

    Attributes
    ----------
    typical
        The rows that centres and scales are taken from.
    classes
        The sorted labels, of which ``targets`` holds the positions. None for a regression.
    """

    rows: np.ndarray
    typical: np.ndarray
    targets: np.ndarray
    columns: Columns
    classes: list[Any] | None
    index: pd.Index | None

    @classmethod
    def of(cls, X: Any, y: Any, task: Task, skip_codes: bool) -> "Training":
        if task not in ("regression", "classification"):
            raise GVIError(f"task must be 'regression' or 'classification', got {task!r}.")
        kind = pd.api.types.infer_dtype(np.asarray(y, dtype=object).ravel())
        if task == "regression" and kind == "string":
            raise GVIError("y holds text. Convert it to numbers, or pass task='classification'.")
        y, classes = _encode(y) if task == "classification" else (y, None)
        rows, targets, columns = as_data(X, y, min_rows=2)
        if np.ptp(targets) == 0:
            raise GVIError(
                "y has the same value in every row, so there is nothing to learn. "
                "Pass rows with at least two values of y."
            )
        targets = targets.astype(int if classes else float)
        typical = without_codes(rows) if skip_codes else rows
        return cls(rows.copy(), typical, targets, columns, classes, row_index(X))

    @property
    def outputs(self) -> tuple[str, ...]:
        """The dimensions that the latent function has beyond the rows."""
        return ("label",) if self.classes and len(self.classes) > 2 else ()

    def new_model(self, coords: dict[str, Any]) -> pm.Model:
        """Return a model that holds only the data ``X``."""
        coords = coords | {"column": self.columns.labels or range(self.columns.size)}
        if self.classes:
            coords["label"] = self.classes
        return model_with_table(self.rows, self.index, coords, learns=True)

    def inputs(self) -> TensorVariable:
        """Return the data ``X`` of the model in context."""
        # Without this check, a single new column would broadcast against the centres.
        return pt.specify_shape(pm.modelcontext(None)["X"], (None, self.columns.size))

    def standardise(self, rows: Any) -> Any:
        """Centre and scale an array or a tensor by the training rows."""
        # Rounding gives a constant column a tiny sd that is not zero.
        scale = np.where(np.ptp(self.typical, axis=0) > 0, self.typical.std(axis=0), np.inf)
        return (rows - self.typical.mean(axis=0)) / scale

    def centre_and_scale(self) -> tuple[np.float64, np.float64]:
        """Return the mean and sd of the targets, without any gross outliers."""
        distance = np.abs(self.targets - np.median(self.targets))
        kept = self.targets[distance <= FENCE * np.median(distance[distance > 0])]
        return kept.mean(), kept.std()

    def noise(self) -> TensorVariable:
        """Add the sd of the noise, in the units of y."""
        # Gaussian on the log scale, so Renyi is finite for any alpha. Its mean, where a fit
        # starts, is the sd of y.
        return pm.LogNormal("sigma", np.log(self.centre_and_scale()[1]) - 2, 2.0)

    def observe_values(self, mean: TensorVariable, sigma: Any) -> None:
        """Add ``y`` for a regression, given its mean and sd in its own units."""
        rows = pm.modelcontext(None)["X"].shape[0]
        pm.Normal("y", mean_of_rows(mean), sigma, observed=self.targets, shape=rows, dims="row")

    def observe_labels(self, logits: TensorVariable) -> None:
        """Add ``y`` for a classification."""
        rows = pm.modelcontext(None)["X"].shape[0]
        likelihood = pm.Categorical if self.outputs else pm.Bernoulli
        likelihood("y", logit_p=logits, observed=self.targets, shape=rows, dims="row")


def _encode(y: Any) -> tuple[Any, list[Any]]:
    """Return each label's position among the sorted labels, and those labels."""
    labels = np.asarray(y, dtype=object)
    if labels.shape[1:] not in ((), (1,)):
        raise GVIError(
            f"y must hold one label per row, got shape {labels.shape}. If it is one-hot, pass the "
            "position of each row's 1."
        )
    codes, classes = pd.factorize(labels.ravel(), sort=True)
    if (missing := np.flatnonzero(codes < 0)).size:
        raise GVIError(
            f"y has no label in rows {missing[:10].tolist()} (counting from 0). Drop those rows."
        )
    if len(classes) > 2 and any(isinstance(x, float) and not x.is_integer() for x in classes):
        raise GVIError(
            f"y holds {len(classes)} different numbers, some with fractions, which do not look "
            "like class labels. Use task='regression', or pass the labels as text or integers."
        )
    # The index is kept, so that X and y are still checked to be in the same order.
    is_labelled = isinstance(y, pd.Series | pd.DataFrame)
    return pd.Series(codes, y.index) if is_labelled else codes, classes.tolist()
