"""
MCMC, VI and GVI on one hierarchical model
==========================================

Eight sites share a slope, and one row in twenty is shifted by 20 standard deviations. NUTS and ADVI
both target the ordinary posterior, so they agree, and the outliers mislead both. GVI fits the same
model under the beta loss.
"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_gvi as gvi

rng = np.random.default_rng(0)
site, x = np.arange(160) % 8, rng.uniform(-2, 2, 160)
y = rng.normal(rng.normal(1, 1.5, 8)[site] + 2 * x, 0.5)
y[rng.choice(160, 8, replace=False)] += 10

with pm.Model(coords={"site": list("ABCDEFGH"), "row": range(160)}) as model:
    grand_mean, tau = pm.Normal("grand_mean", 0, 5), pm.LogNormal("tau", 0, 0.5)
    level = pm.Normal("level", grand_mean, tau, dims="site")
    slope, sigma = pm.Normal("slope", 0, 5), pm.HalfNormal("sigma", 2)
    mu = level[pm.Data("site_index", site, dims="row")] + slope * pm.Data("x", x, dims="row")
    pm.Normal("y", mu, sigma, observed=y, dims="row")

    nuts = pm.sample(tune=500, chains=2, cores=1, random_seed=0, progressbar=False)
    advi = pm.fit(
        10_000, obj_optimizer=pm.adam(learning_rate=0.005), random_seed=0, progressbar=False
    )
    fits = {
        "NUTS": nuts,
        "ADVI": advi.sample(2000, random_seed=0),
        "GVI": gvi.sample(loss=gvi.BetaLoss(1.25), random_seed=0, progressbar=False),
    }

# %%
# The true slope is 2 and the true noise 0.5. GVI has the best robust score. Its plain ``elpd`` is
# the worst, because it gives the outliers almost no probability. The warnings say that the outliers
# move NUTS and ADVI too far for an accurate score, so theirs are a little optimistic.

table = gvi.compare(fits, model, var_names=["slope", "sigma", "tau"], random_seed=0)
print(table.round(2))

# %%
# The ordinary posterior explains the outliers by a noise four times too large, which widens every
# interval. GVI sets those rows aside, and says which they are.

fig, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
gvi.plots.posterior(fits, "slope", ax=axes[0, 0])
gvi.plots.forest(fits, ["level", "sigma"], ax=axes[0, 1])
gvi.plots.observation_weights(fits["GVI"], ax=axes[1, 0])

grid = np.linspace(-2, 2, 30)
new = {"x": grid, "site_index": np.zeros(30, dtype=int)}
bands = {name: gvi.predict(fit, model, new, random_seed=0) for name, fit in fits.items()}
axes[1, 1].plot(x[site == 0], y[site == 0], "k.", label="site A")
gvi.plots.predictive(bands, grid, ax=axes[1, 1])
fig.savefig("compare_mcmc_vi_gvi.png", dpi=120)
