"""
The divergence sets the width
=============================

A mean-field posterior for two correlated coefficients is too narrow under KL. Other divergences
widen it or narrow it further. After a figure of Knoblauch, Jewson and Damoulas (2022).
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi import divergences

X = np.linalg.cholesky(25 * np.array([[1, 0.9], [0.9, 1]])).T
with pm.Model() as model:
    pm.Normal("y", X @ pm.Normal("theta", 0, 1, shape=2), 1, observed=np.zeros(2))
exact_sd = np.sqrt(gvi.conjugate.GaussianLinear(0, 1, 1).update(X, np.zeros(2)).cov[0, 0])

panels = {
    "Weighted KL": [gvi.KL(0.5), gvi.KL(), gvi.KL(2), gvi.KL(4)],
    "Rényi": [gvi.Renyi(alpha) for alpha in (2, 0.5, 0.25, 0.1)],
    "Alpha": [divergences.AlphaDivergence(alpha) for alpha in (2, 1.25, 0.75, 0.5)],
    "Beta": [divergences.BetaDivergence(beta) for beta in (0.75, 1.25, 1.5, 2)],
    "Gamma": [divergences.GammaDivergence(gamma) for gamma in (0.75, 1.25, 1.5, 2)],
    "Others": [divergences.ReverseKL(), divergences.Jeffreys(), divergences.FisherDivergence()],
}
# Under KL, the fit warns that a mean-field q is too narrow, which is the point here.
warnings.filterwarnings("ignore", "The meanfield family fits this posterior poorly")

grid = np.linspace(-1.3, 1.3, 300)
figure, axes = plt.subplots(2, 3, figsize=(12, 6.5), sharex=True, sharey=True, layout="constrained")
for axis, (title, choices) in zip(axes.flat, panels.items(), strict=True):
    exact = stats.norm(0, exact_sd).pdf(grid)
    axis.fill_between(grid, exact, color="0.85", label=f"exact: sd {exact_sd:.2f}")
    for divergence in choices:
        idata = gvi.sample(
            5000, model=model, divergence=divergence, family="meanfield", random_seed=0
        )
        sd = float(idata.posterior["theta"][..., 0].std())
        label = repr(divergence).replace("Divergence", "").removesuffix("()")
        axis.plot(grid, stats.norm(0, sd).pdf(grid), label=f"{label}: sd {sd:.2f}")
    axis.set(title=title, ylim=(0, 4.6))
    axis.legend(fontsize=8, loc="upper left")
figure.supxlabel("first coefficient")
figure.supylabel("marginal density")
figure.savefig("divergence_variances.png", dpi=110)
