"""A Bayesian neural network as a PyMC model."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from pymc_gvi.errors import GVIError, check_count
from pymc_gvi.models.supervised import Task, Training

__all__ = ["neural_network"]


def neural_network(
    X: ArrayLike,
    y: ArrayLike,
    *,
    hidden: int | Sequence[int] = (50,),
    task: Task = "regression",
    skip_codes: bool = True,
) -> pm.Model:
    """Build a fully connected ReLU network with N(0, 1) priors on its weights and biases.

    The network sees standardised inputs, and for a regression gives a standardised target. The
    model takes and returns raw units.

    Parameters
    ----------
    X : array_like or DataFrame
        The raw inputs, with shape (rows, columns). A 1-D input is one column.
    y : array_like
        One value per row, or for a classification one label, which may be text.
    hidden : int or sequence of int
        The number of units in each hidden layer.
    task : {"regression", "classification"}
        A regression has Normal noise. A classification is Bernoulli for two classes and
        categorical for more.
    skip_codes : bool, default True
        Give values that lie far beyond the rest of their column, such as 9999 for a missing one,
        no say in the scales and the default priors. False builds the model of version 0.3.

    Returns
    -------
    pymc.Model
        With the data ``X`` (``row``, ``column``); the weights and biases ``w1``, ``b1``, ``w2``,
        ``b2`` and so on; and the observed ``y`` (``row``). A regression also has ``sigma``, the sd
        of the noise in the units of y. In a classification, ``y`` holds each row's position in
        ``model.coords["label"]``, the sorted labels.
    """
    widths = np.atleast_1d(np.asarray(hidden, dtype=object)).tolist()
    if not widths:
        raise GVIError("hidden is empty. Give the width of at least one layer, such as (50,).")
    for width in widths:
        check_count("Each width in hidden", width)
    data = Training.of(X, y, task, skip_codes)

    units = {f"unit{i}": range(width) for i, width in enumerate(widths, 1)}
    with data.new_model(units) as model:
        layer, inputs = data.standardise(data.inputs()), "column"
        for i, outputs in enumerate([*((name,) for name in units), data.outputs], 1):
            weights = pm.Normal(f"w{i}", 0.0, 1.0, dims=(inputs, *outputs))
            layer = layer @ weights + pm.Normal(f"b{i}", 0.0, 1.0, dims=outputs or None)
            if i <= len(units):
                # The gradient of this ReLU takes half the passes over the array of maximum's.
                layer, inputs = layer * (layer > 0), outputs[0]
        if data.classes:
            data.observe_labels(layer)
        else:
            centre, scale = data.centre_and_scale()
            data.observe_values(centre + scale * layer, data.noise())
    return model
