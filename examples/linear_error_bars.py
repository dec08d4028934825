"""
Maximum likelihood against Bayes
================================

Both fits use the same Gaussian bumps. Maximum likelihood treats its coefficients as known, so its
band is equally narrow everywhere, even where there are no data. The Bayesian band widens there.
"""

import matplotlib.pyplot as plt
import numpy as np

from pymc_gvi import conjugate, features

rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(-4, -1.5, 15), rng.uniform(1.5, 4, 15)])
y = rng.normal(np.sin(x), 0.2)

phi = features.GaussianBasis(np.linspace(-6, 6, 11)).fit(x)
fits = {
    "Maximum likelihood": conjugate.maximum_likelihood(phi(x), y),
    "Full Bayes": conjugate.full_bayes(phi(x), y),
}

# %%
# Every ``predict`` returns a SciPy distribution, so the same code draws both bands.

grid = np.linspace(-6, 6, 300)
fig, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
for ax, (name, fit) in zip(axes, fits.items(), strict=True):
    predictive = fit.predict(phi(grid))
    ax.fill_between(grid, *predictive.interval(0.9), alpha=0.3, label="90% interval")
    ax.plot(grid, predictive.mean(), label="mean")
    ax.plot(grid, np.sin(grid), "k--", linewidth=1, label="truth")
    ax.plot(x, y, "ko", markersize=4)
    ax.set(title=name, xlabel="x", ylim=(-3, 3))
axes[0].set_ylabel("y")
axes[1].legend(loc="upper center", ncols=3)
fig.savefig("linear_error_bars.png", dpi=120)
