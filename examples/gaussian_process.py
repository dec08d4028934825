"""
A Gaussian process with outliers
================================

A sparse GP learns its lengthscale, amplitude and noise from data in which one row in ten is far
off. Standard VI takes those rows for noise, and blurs the curve. Under the beta loss the GP follows
the other rows, and its band widens only where there are no data.
"""

import matplotlib.pyplot as plt
import numpy as np

import pymc_gvi as gvi

rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(0, 4, 60), rng.uniform(6, 10, 60)])
grid = np.linspace(-1, 11, 200)


def curve(x):
    return np.sin(2 * x) + np.sin(x / 2)


y = rng.normal(curve(x), 0.15)
y[::10] += rng.uniform(4, 7, 12)

model = gvi.models.sparse_gp(x, y, inducing=30)
losses = {"Standard VI": gvi.LogLoss(), "GVI with BetaLoss(1.25)": gvi.BetaLoss(1.25)}
fits = {
    name: gvi.sample(500, model=model, loss=loss, random_seed=0, progressbar=False)
    for name, loss in losses.items()
}

# %%
# The model takes raw rows, and predicts in the units of y. Each point is coloured by how fully it
# counted in the fit.

fig, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
for ax, (name, idata) in zip(axes, fits.items(), strict=True):
    draws = gvi.predict(idata, model, {"X": grid[:, None]}, random_seed=0).predictions["y"]
    low, high = draws.quantile([0.05, 0.95], ("chain", "draw"))
    ax.fill_between(grid, low, high, alpha=0.3, label="90% interval")
    ax.plot(grid, draws.mean(("chain", "draw")), label="mean")
    ax.plot(grid, curve(grid), "k--", linewidth=1, label="truth")
    weights = gvi.observation_weights(idata)["y"]
    points = ax.scatter(x, y, s=12, c=weights, cmap="copper_r", vmin=0, vmax=1, zorder=3)
    ax.set(title=name, xlabel="x")
axes[0].set_ylabel("y")
fig.legend(*axes[1].get_legend_handles_labels(), loc="outside lower center", ncols=3)
fig.colorbar(points, ax=axes, label="weight of the row")
fig.savefig("gaussian_process.png", dpi=120)
