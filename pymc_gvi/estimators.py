"""Robust Bayesian regression and classification as scikit-learn estimators."""

import json
from abc import abstractmethod
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy import special, stats
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    check_random_state,
    validate_data,
)

from pymc_gvi.api.entry import sample
from pymc_gvi.encoding import as_numbers_and_labels, encoder, label_columns, warn_of_unknown
from pymc_gvi.errors import GVIError
from pymc_gvi.features import Identity
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inputs import as_column, as_counts, as_pandas, row_index
from pymc_gvi.losses import BetaLoss, LogLoss
from pymc_gvi.models.linear import hierarchical_model
from pymc_gvi.models.logistic import logistic_model
from pymc_gvi.spreads import ordinary_rows
from pymc_gvi.workflow import observation_weights
from pymc_gvi.workflow.draws import stacked

__all__ = ["GVIClassifier", "GVIRegressor"]

#: The rows whose class probabilities are computed at a time, and the spacing of the draws used.
BATCH, THINNING = 64, 4


def _prior_for_collinear(X: np.ndarray, y: np.ndarray) -> tuple[float, float] | None:
    """Return a prior wide enough for nearly collinear columns, which may need large coefficients.

    With few rows for each column, shrinking those is worth more.
    """
    columns = stats.zscore(X[:, np.ptp(X, axis=0) > 0])
    if len(X) < 5 * X.shape[1] or not columns.size or not np.ptp(y):
        return None
    basis, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    basis, sizes = basis[:, sizes > 1e-6 * sizes[0]], sizes[sizes > 1e-6 * sizes[0]]
    noise = np.std(y - basis @ (basis.T @ y)) / np.std(y)
    # That is the sd which the data leave along the direction that they tell least of.
    return (7.0, 7 * (30 * noise / sizes[-1]) ** 2) if noise > sizes[-1] / 2 else None


class _Estimator(BaseEstimator):
    beta: float | Literal["auto"]
    calibrate: Any
    random_state: Any

    def to_model(self) -> pm.Model:
        """Return the PyMC model that was fitted, for ``gvi.report``, ``gvi.loo`` and the like."""
        return self._build(*self._training)

    @abstractmethod
    def _build(self, X: Any, y: np.ndarray, typical: np.ndarray) -> pm.Model: ...

    def _counted(self, X: Any, y: Any, sample_weight: ArrayLike | None) -> RowWeights:
        check_consistent_length(X, y)
        rows, index = RowWeights.even(len(y)), row_index(X)
        if sample_weight is None:
            return rows
        column = as_column("sample_weight", sample_weight, "y", len(y) if index is None else index)
        return rows.times(as_counts(column, "y"))

    def _sample(self, X: Any, y: Any, counted: RowWeights) -> None:
        """Fit the rows that count. Each has as much say in the scales and priors as it counts."""
        table, kept, index = self._table(X, reset=True), counted.index, row_index(X)
        self.encoder_ = encoder(list(table), self._labels).fit(table.iloc[counted.written_out()])
        has_names = hasattr(self, "feature_names_in_")
        names = self.encoder_.get_feature_names_out() if has_names else None
        rows = pd.DataFrame(self.encoder_.transform(table), index, names, dtype=float)
        self._training = rows.iloc[kept], y[kept], np.searchsorted(kept, counted.written_out())
        calibrate = self.calibrate
        if np.ndim(calibrate):
            calibrate = as_column("calibrate", calibrate, "y", rows.index).to_numpy()[kept]
        self.idata_ = sample(
            model=self.to_model(),
            loss=LogLoss() if self.beta == 1 else BetaLoss(self.beta),
            calibrate=bool(calibrate) if isinstance(calibrate, np.bool_ | int) else calibrate,
            sample_weight=None if counted.is_even else counted.counts,
            random_seed=check_random_state(self.random_state),
            progressbar=False,
        )
        attrs = self.idata_["posterior"].attrs
        if "unfinished" in attrs["findings"]:  # or a search over many fits would go on
            raise KeyboardInterrupt
        self.beta_ = json.loads(attrs["powers"])["y"]
        self.row_weights_ = counted.filled(observation_weights(self.idata_)["y"].to_numpy(), np.nan)

    def _table(self, X: Any, reset: bool) -> pd.DataFrame:
        """Check the inputs as scikit-learn does, but leave a data frame its categories."""
        frame = as_pandas(X)
        if isinstance(frame, pd.DataFrame):
            validate_data(self, frame, reset=reset, skip_check_array=True)
        else:
            options = {"ensure_all_finite": "allow-nan", "ensure_min_samples": 1 + reset}
            frame = pd.DataFrame(validate_data(self, X, reset=reset, dtype=float, **options))
        names = getattr(self, "feature_names_in_", range(frame.shape[1]))
        frame = frame.set_axis([str(x) for x in names], axis=1)
        if reset:
            self._labels = label_columns(frame)
        return as_numbers_and_labels(frame, self._labels)

    def _rows(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        warn_of_unknown(self.encoder_, table := self._table(X, reset=False), self._labels)
        return self.encoder_.transform(table)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _draws(self, name: str) -> np.ndarray:
        return stacked(self.idata_["posterior"][name])


class GVIRegressor(RegressorMixin, _Estimator):
    """A linear regression that discounts outliers, and learns its noise and its shrinkage.

    It fits :func:`~pymc_gvi.models.hierarchical_regression`, with an intercept and with
    standardised columns.

    Parameters
    ----------
    beta
        The power of :class:`~pymc_gvi.BetaLoss`, or ``"auto"`` for the lowest that withstands the
        outliers. At 1 it is ordinary Bayesian inference.
    calibrate
        Give the coefficients their sandwich spread, as in :func:`~pymc_gvi.sample`.
    random_state
        The same seed gives the same fit.

    Attributes
    ----------
    coef_, intercept_
        The posterior means, in raw units, for the columns that ``encoder_`` gives.
    encoder_
        It fills in and marks missing numbers, and gives each category of a data frame a column.
    beta_
        The power that was used.
    row_weights_
        How fully each training row counted, from 0 to 1, or NaN if its ``sample_weight`` was 0.
    idata_
        The posterior draws, as ArviZ data.
    """

    def __init__(
        self,
        beta: float | Literal["auto"] = "auto",
        *,
        calibrate: bool | Literal["auto"] | ArrayLike = "auto",
        random_state: Any = None,
    ) -> None:
        self.beta, self.calibrate, self.random_state = beta, calibrate, random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model, and warn if the fit should not be trusted."""
        y = validate_data(self, y=y, y_numeric=True)
        self._sample(X, y, self._counted(X, y, sample_weight))
        means = self._draws("theta").mean(axis=0)
        self.intercept_, self.coef_ = means[0], means[1:]
        return self

    def _build(self, X: Any, y: np.ndarray, typical: np.ndarray) -> pm.Model:
        rows = ordinary_rows(X.to_numpy(), y, typical)
        prior = _prior_for_collinear(X.to_numpy()[rows], y[rows])
        return hierarchical_model(X, y, None, prior, Identity(), True, typical)

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Return the predictive means, and with ``return_std`` their sds, noise included."""
        rows = self._rows(X)
        means = rows @ self.coef_ + self.intercept_
        if not return_std:
            return means
        design = np.column_stack([np.ones(len(rows)), rows])
        # The covariance itself would cancel to nothing for a column far from zero.
        theta = self._draws("theta")
        root = np.linalg.qr(theta - theta.mean(axis=0), mode="r")
        variances = ((design @ root.T) ** 2).sum(axis=1) / (len(theta) - 1)
        return means, np.sqrt(variances + self._draws("sigma2").mean())


class GVIClassifier(ClassifierMixin, _Estimator):
    """A logistic regression that discounts wrong labels, for two classes or more.

    It fits :func:`~pymc_gvi.models.logistic_regression`.

    Parameters
    ----------
    beta
        The power of :class:`~pymc_gvi.BetaLoss`, or ``"auto"``. Wrong labels are mild outliers, so
        it is higher than a regression's. At 1 it is ordinary Bayesian inference.
    calibrate, random_state
        As for :class:`GVIRegressor`.

    Attributes
    ----------
    classes_
        The sorted labels.
    coef_, intercept_, encoder_, beta_, row_weights_, idata_
        As for :class:`GVIRegressor`, with a row of coefficients for each class if there are more
        than two.
    """

    def __init__(
        self,
        beta: float | Literal["auto"] = 1.5,
        *,
        calibrate: bool | Literal["auto"] | ArrayLike = "auto",
        random_state: Any = None,
    ) -> None:
        self.beta, self.calibrate, self.random_state = beta, calibrate, random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model, and warn if the fit should not be trusted."""
        if isinstance(y := as_pandas(y), pd.Series | list) and np.ndim(y) == 1:
            if pd.isna(y).any():
                raise GVIError("y has missing labels. Drop those rows.")
            y = np.array(list(y))  # Nullable and object columns give their plain type.
        y = validate_data(self, y=y)
        check_classification_targets(y)
        counted = self._counted(X, y, sample_weight)
        self.classes_ = np.unique(np.asarray(y)[counted.index])
        if len(self.classes_) < 2:
            raise GVIError("y has only one class. Pass rows of at least two.")
        self._sample(X, y, counted)
        self.coef_ = np.atleast_2d(self._draws("theta").mean(axis=0).T)
        self.intercept_ = np.atleast_1d(self._draws("intercept").mean(axis=0))
        return self

    def _build(self, X: Any, y: np.ndarray, typical: np.ndarray) -> pm.Model:
        return logistic_model(X, y, 2.5, False, typical)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the posterior mean of each class's probability, in the order of ``classes_``."""
        rows, theta, intercept = self._rows(X), self._draws("theta"), self._draws("intercept")
        if len(self.classes_) == 2:
            theta, intercept = (np.stack([0 * x, x], axis=-1) for x in (theta, intercept))
        # NumPy is slow along a short last axis, so the classes come first.
        theta, intercept = theta[::THINNING].T.copy(), intercept[::THINNING].T[:, None]
        parts = np.split(rows, range(BATCH, len(rows), BATCH))
        return np.hstack([special.softmax(x @ theta + intercept, 0).mean(axis=2) for x in parts]).T

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable label of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
