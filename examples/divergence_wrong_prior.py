"""
A prior that is wrong
=====================

As the prior mean moves away from the data, KL drags the posterior along and stays as confident as
ever. Here the data are more precise than the prior, so Rényi's divergence under 1 stays near them,
and widens to show the conflict. After a figure of Knoblauch, Jewson and Damoulas (2022).
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_gvi as gvi

X = np.linalg.cholesky(25 * np.array([[1, 0.9], [0.9, 1]])).T
distances = [0, 5, 10, 20, 35, 50, 75, 100]
warnings.filterwarnings("ignore", "The meanfield family fits this posterior poorly")


def interval(distance, divergence):
    with pm.Model():
        pm.Normal("y", X @ pm.Normal("theta", distance, 1, shape=2), 1, observed=np.zeros(2))
        idata = gvi.sample(divergence=divergence, family="meanfield", random_seed=0)
    return idata.posterior["theta"][..., 0].quantile([0.05, 0.5, 0.95]).to_numpy()


choices = [gvi.KL(), gvi.KL(2), gvi.Renyi(0.75), gvi.Renyi(0.5)]
figure, axes = plt.subplots(1, 4, figsize=(11, 3.3), sharey=True, layout="constrained")
for axis, divergence, colour in zip(axes, choices, ["C0", "C0", "C1", "C1"], strict=True):
    low, middle, high = np.transpose([interval(x, divergence) for x in distances])
    axis.fill_between(distances, low, high, color=colour, alpha=0.25, label="90% interval")
    axis.plot(distances, middle, color=colour, label="median")
    axis.axhline(0, color="k", linestyle="--", label="least squares")
    axis.set(title=repr(divergence), xlabel="prior mean")
axes[0].set_ylabel("first coefficient")
axes[0].legend(loc="lower left")
figure.savefig("divergence_wrong_prior.png", dpi=110)
