"""
The posterior narrows as points arrive
======================================

A straight line has two coefficients, so its whole posterior fits in a picture. Each update returns
the prior for the next one, and no row is stored. One point pins down one direction only; the
second closes the ridge.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

from pymc_gvi import conjugate, features

rng = np.random.default_rng(0)
truth, sigma = np.array([-0.3, 0.5]), 0.2
x = rng.uniform(-1, 1, 20)
phi = features.Identity().fit(x)
y = rng.normal(phi(x) @ truth, sigma)

beliefs = [conjugate.GaussianLinear(mean=[0, 0], cov=0.5, sigma=sigma)]
for row, value in zip(phi(x), y, strict=True):
    beliefs.append(beliefs[-1].update(row, value))

# %%
# The top row shows the density of the coefficients, and the bottom row lines drawn from it.

intercept, slope = np.meshgrid(*2 * [np.linspace(-1.2, 1.2, 200)])
ends = np.array([-1.0, 1.0])
fig, axes = plt.subplots(2, 4, figsize=(11, 5.5), sharex="row", sharey="row", layout="constrained")
for (top, bottom), seen in zip(axes.T, [0, 1, 2, 20], strict=True):
    belief = beliefs[seen]
    density = stats.multivariate_normal(belief.mean, belief.cov).pdf(np.dstack([intercept, slope]))
    top.contourf(intercept, slope, density, levels=8, cmap="Blues")
    top.plot(*truth, "+", color="C3", markersize=10, label="truth")
    top.set(title=f"Points seen: {seen}", xlabel="intercept")

    theta = belief.sample(20, chains=1, random_seed=rng).posterior["theta"].values[0]
    bottom.plot(ends, phi(ends) @ theta.T, color="C0", alpha=0.4, linewidth=1)
    bottom.plot(x[:seen], y[:seen], "ko", markersize=4)
    bottom.set(xlabel="x", ylim=(-1.5, 1.5))
axes[0, 0].set_ylabel("slope")
axes[0, 0].legend()
axes[1, 0].set_ylabel("y")
fig.savefig("linear_sequential.png", dpi=120)
