"""
The evidence chooses a polynomial's degree
==========================================

The data come from a cubic. The likelihood of the best fit can only rise with the degree. The
evidence averages over the prior, so it charges for flexibility that the data do not use, and it
needs no held-out rows.
"""

import matplotlib.pyplot as plt
import numpy as np

from pymc_gvi import conjugate, features

rng = np.random.default_rng(0)
x = rng.uniform(-2, 2, 30)
y = rng.normal(1 - 2 * x + 0.5 * x**2 + x**3, 0.7)

prior = conjugate.NormalInverseGamma(mean=0, unscaled_cov=10, a=1, b=1)
maps = [features.Polynomial(degree).fit(x) for degree in range(10)]
posteriors = [prior.update(phi(x), y) for phi in maps]
evidence = [posterior.log_evidence for posterior in posteriors]
likelihood = [
    conjugate.maximum_likelihood(phi(x), y).predict(phi(x)).logpdf(y).sum() for phi in maps
]
best = int(np.argmax(evidence))
print(f"The evidence is highest at degree {best}.")

# %%
# A line misses the shape, and degree 9 is far less sure than it need be beyond the data.

fig, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.plot(likelihood, "o-", color="grey", label="maximum log likelihood")
left.plot(evidence, "ko-", label="log evidence")
left.set(xlabel="degree", ylabel="log density of y", xticks=range(10))
left.legend()

grid = np.linspace(-2.3, 2.3, 200)
for degree in (1, best, 9):
    predictive = posteriors[degree].predict(maps[degree](grid))
    right.plot(grid, predictive.mean(), label=f"degree {degree}")
    right.fill_between(grid, *predictive.interval(0.9), alpha=0.15)
right.plot(x, y, "ko", markersize=4)
right.set(xlabel="x", ylabel="y", ylim=(-6, 11))
right.legend(title="mean and 90% interval")
fig.savefig("linear_evidence.png", dpi=120)
