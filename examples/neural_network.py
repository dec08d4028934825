"""
A neural network with outliers
==============================

One row in ten is shifted far upwards. Standard VI has to explain those rows as noise, so its band
is wide and its mean is pulled up. Under the beta loss the same network lets them go.
"""

import matplotlib.pyplot as plt
import numpy as np

import pymc_gvi as gvi

rng = np.random.default_rng(0)
x = rng.uniform(0, 100, 200)
grid = np.linspace(0, 100, 200)


def curve(x):
    return 40 + 0.3 * x + 15 * np.sin(x / 12)


y = rng.normal(curve(x), 2)
y[::10] += rng.uniform(40, 70, 20)

model = gvi.models.neural_network(x, y)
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
fig.savefig("neural_network.png", dpi=120)
