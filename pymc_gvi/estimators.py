"""Robust Bayesian regression and classification as scikit-learn estimators."""

import json
from abc import abstractmethod
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from pymc_gvi.adapters.entry import sample
from pymc_gvi.errors import GVIError
from pymc_gvi.features import Identity
from pymc_gvi.inputs import row_index
from pymc_gvi.losses import BetaLoss, LogLoss
from pymc_gvi.models import hierarchical_regression, logistic_regression
from pymc_gvi.workflow import observation_weights
from pymc_gvi.workflow.draws import stacked

__all__ = ["GVIClassifier", "GVIRegressor"]

#: The rows whose class probabilities are computed at a time, at every draw.
BATCH = 256


class _Estimator(BaseEstimator):
    beta: float | Literal["auto"]
    calibrate: bool
    random_state: Any

    def to_model(self) -> pm.Model:
        """Return the PyMC model that was fitted, for ``gvi.report``, ``gvi.loo`` and the like."""
        return self._build(*self._training)

    @abstractmethod
    def _build(self, X: Any, y: np.ndarray) -> pm.Model: ...

    def _sample(self, X: ArrayLike, rows: np.ndarray, y: ArrayLike) -> None:
        names = getattr(self, "feature_names_in_", None)
        self._training = pd.DataFrame(rows, row_index(X), names, copy=True), np.array(y)
        self.idata_ = sample(
            model=self.to_model(),
            loss=LogLoss() if self.beta == 1 else BetaLoss(self.beta),
            calibrate=bool(self.calibrate),
            random_seed=check_random_state(self.random_state),
            progressbar=False,
        )
        self.beta_ = json.loads(self.idata_["posterior"].attrs["powers"])["y"]
        self.row_weights_ = observation_weights(self.idata_)["y"].to_numpy()

    def _rows(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=float)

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
        The posterior means, in raw units.
    beta_
        The power that was used.
    row_weights_
        How fully each training row counted, from 0 to 1.
    idata_
        The posterior draws, as ArviZ data.
    """

    def __init__(
        self,
        beta: float | Literal["auto"] = 1.25,
        *,
        calibrate: bool = False,
        random_state: Any = None,
    ) -> None:
        self.beta, self.calibrate, self.random_state = beta, calibrate, random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the model, and warn if the fit should not be trusted."""
        rows, y = validate_data(self, X, y, y_numeric=True, dtype=float, ensure_min_samples=2)
        self._sample(X, rows, y)
        means = self._draws("theta").mean(axis=0)
        self.intercept_, self.coef_ = means[0], means[1:]
        return self

    def _build(self, X: Any, y: np.ndarray) -> pm.Model:
        return hierarchical_regression(X, y, features=Identity(), standardize=True)

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Return the predictive means, and with ``return_std`` their sds, noise included."""
        rows = self._rows(X)
        means = rows @ self.coef_ + self.intercept_
        if not return_std:
            return means
        design = np.column_stack([np.ones(len(rows)), rows])
        variances = (design @ np.cov(self._draws("theta").T) * design).sum(axis=1)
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
    coef_, intercept_, beta_, row_weights_, idata_
        As for :class:`GVIRegressor`, with a row of coefficients for each class if there are more
        than two.
    """

    def __init__(
        self,
        beta: float | Literal["auto"] = 1.5,
        *,
        calibrate: bool = False,
        random_state: Any = None,
    ) -> None:
        self.beta, self.calibrate, self.random_state = beta, calibrate, random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the model, and warn if the fit should not be trusted."""
        rows, y = validate_data(self, X, y, dtype=float, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise GVIError("y has only one class. Pass rows of at least two.")
        self._sample(X, rows, y)
        self.coef_ = np.atleast_2d(self._draws("theta").mean(axis=0).T)
        self.intercept_ = np.atleast_1d(self._draws("intercept").mean(axis=0))
        return self

    def _build(self, X: Any, y: np.ndarray) -> pm.Model:
        return logistic_regression(X, y)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the posterior mean of each class's probability, in the order of ``classes_``."""
        rows, theta, intercept = self._rows(X), self._draws("theta"), self._draws("intercept")
        if len(self.classes_) == 2:
            theta, intercept = (np.stack([0 * x, x], axis=-1) for x in (theta, intercept))
        return np.vstack(
            [
                special.softmax(np.tensordot(part, theta, (1, 1)) + intercept, axis=-1).mean(axis=1)
                for part in np.split(rows, range(BATCH, len(rows), BATCH))
            ]
        )

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable label of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
