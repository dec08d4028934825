"""Draw from the Gibbs posterior: by chains in each of its modes, or by resampling q's draws."""

import json
from collections.abc import Generator
from functools import partial

import numpy as np
from scipy import special

from pymc_gvi.compat import smooth_weights
from pymc_gvi.errors import GVIError
from pymc_gvi.inference.draw import importance, sandwich
from pymc_gvi.inference.draw.bridge import log_mass
from pymc_gvi.inference.draw.calibration import clusters_of
from pymc_gvi.inference.draw.chains import DRAWS, LIMIT, ShortChains, obstacle
from pymc_gvi.inference.draw.check import errors_of, measured, unmixed
from pymc_gvi.inference.draw.mixing import end_to_end, nested_rhat
from pymc_gvi.inference.draw.necks import unreached
from pymc_gvi.inference.fit import Draws, Fit, Steps
from pymc_gvi.inference.locate.modes import restarted
from pymc_gvi.inference.request import Request
from pymc_gvi.inference.runtime import stops, untimed, why_stopped
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.verdict import Finding

STATS = ("acceptance_rate", "diverging", "energy", "n_steps", "step_size")
#: The transitions that give each mode's share roughly, to decide how much work it deserves.
ROUGH_TRANSITIONS = 4
MOST_MEASURED = 500


def check_request(fit: Fit) -> None:
    """Refuse draws that cannot be had."""
    request = fit.request
    if request.insists_on_calibrating:
        clusters_of(fit)
    if (request.resample or request.correct is True) and fit.problem.blocks:
        raise GVIError(
            f"{'resample' if request.resample else 'correct'}=True targets the Gibbs posterior, "
            "which is the answer under KL only. Leave it out, or use divergence=KL()."
        )


def chains_follow(fit: Fit) -> bool:
    """Say whether chains will make the draws, if q should need them."""
    request = fit.request
    may_run = request.correct and request.is_automatic and not request.resample
    return request.correct is True or bool(may_run and not obstacle(fit))


def draw(fit: Fit, rng: np.random.Generator) -> Steps:
    """Give the fit its draws, and q's error if chains measure that."""
    if fit.request.resample:
        return _resampled(fit, rng)
    is_needed = fit.request.correct is True or fit.modes or not fit.verdict.is_right
    if is_needed and chains_follow(fit) and fit.problem.family.size and not fit.verdict.is_broken:
        return (yield from _corrected(fit, rng))
    return fit.but(draws=Draws(_own_draws(fit, rng)))


def _length(request: Request) -> int:
    """Return the draws that each chain makes. The sandwich needs many, however few are wanted."""
    return max(request.draws, request.insists_on_calibrating * -(-sandwich.DRAWS // request.chains))


def _corrected(fit: Fit, rng: np.random.Generator) -> Steps:
    request, count = fit.request, _length(fit.request) * fit.request.chains
    runs: list[ShortChains] = []
    try:
        runs.append(ShortChains(fit, count, request.chains, rng))
        yield from runs[0].warm_up()
        if fit.is_sketch and not fit.modes and (thetas := runs[0].without_steps(count)) is not None:
            draws = Draws(fit.target.complete(thetas, rng), {}, {"corrected": 1})
            return measured(fit, runs[0], None).but(draws=draws)
        fit = yield from explore(fit, runs, count, request.chains, rng)
        shares = special.softmax([log_mass(x)[0] for x in runs]) if runs[1:] else np.ones(1)
    except stops() as stop:
        runs, shares = runs[:1], np.ones(1)
        has_draws = any(x.has_draws for x in runs)
        what = "they may not have mixed" if has_draws else "these are q's own, unchecked draws"
        kind, cause = why_stopped(stop)
        faults = [Finding(kind, f"The chains that correct the fit were {cause}, so {what}.")]
        faults += [x for x in fit.verdict.findings if x.kind == "modes"]
        if not fit.verdict.is_right:
            fit = fit.judged(checked=f"none: the chains were {cause}")
        return _with_draws(fit, runs, shares, faults, rng)
    with untimed():
        # Measuring so large a q would take a good part of the time, and no draw comes from it.
        is_large = fit.problem.family.size > MOST_MEASURED and not fit.verdict.is_right
        errors = None if fit.is_sketch or is_large else errors_of(fit, runs[0], rng)
        fit = measured(fit, runs[0], errors)
        weighty = [x for x, share in zip(runs, shares, strict=True) if share > 0.01]
        faults = [unmixed(fit, x) for x in weighty if x.error > LIMIT][:1]
        faults = faults or [*unreached(fit, runs[0])]
        faults += [_shared(fit, shares)] if weighty[1:] else []
        return _with_draws(fit, runs, shares, faults, rng)


def _with_draws(
    fit: Fit,
    runs: list[ShortChains],
    shares: np.ndarray,
    faults: list[Finding],
    rng: np.random.Generator,
) -> Fit:
    if not runs or not all(x.has_draws for x in runs):
        return fit.but(draws=Draws(_own_draws(fit, rng), findings=tuple(faults)))
    arrays = _mixed(runs, shares, fit.request, rng)
    attributes = {
        "corrected": 1,
        "short_chains": sum(x.count for x in runs),
        "replaced_chains": sum(x.chains.replaced for x in runs),
        "transitions": runs[0].chains.transitions,
        "chain_error": runs[0].error,
        "nested_rhat": max(nested_rhat(x.kept()) for x in runs),
        "mode_shares": json.dumps(sorted(shares.round(4).tolist(), reverse=True)),
    }
    thetas = fit.target.complete(arrays.pop("draws"), rng)
    return fit.but(draws=Draws(thetas, arrays, attributes, tuple(faults)))


def explore(
    fit: Fit, runs: list[ShortChains], draws: int, multiple: int, rng: np.random.Generator
) -> Generator[None, None, Fit]:
    """Fill ``runs`` with chains for each mode, and begin again if one finds a far higher one."""
    for attempt in range(3):
        if attempt or not runs:
            runs[:] = [ShortChains(fit, draws, multiple, rng)]
        yield from runs[0].warm_up()
        if fit.modes:
            # What the chains reach with ease is a part of the same mode, such as a curved valley.
            owners = _owners(fit.modes, runs[0].chains.state.draws)
            apart = [q for i, q in enumerate(fit.modes) if i and np.mean(owners == i) < 0.1]
            fit = fit.with_modes((fit.modes[0], *apart))
        for i, q in enumerate(fit.modes):
            if i:
                there = fit.but(point=q).judged(is_near=False)
                runs.append(ShortChains(there, draws, multiple, rng))
            runs[i].keep_in(partial(_is_in, fit.modes, i))
            yield from runs[i].warm_up()
        rough = [log_mass(x, ROUGH_TRANSITIONS)[0] for x in runs] if runs[1:] else [0.0]
        for short, share in zip(runs, special.softmax(rough), strict=True):
            # A mode with a small share of the draws adds little to their error.
            short.weight = min(np.sqrt(share + 0.05), 1)
            yield from short.run()
        escapes = [x.escape for x in runs if x.escape is not None]
        if not escapes or attempt == 2 or (moved := restarted(fit, escapes[0], rng)) is None:
            break
        fit = moved
    return fit


@untimed()
def _resampled(fit: Fit, rng: np.random.Generator) -> Fit:
    count = _length(fit.request) * fit.request.chains
    shape = max(8 * count, DRAWS), len(fit.problem.family.noise.order)
    thetas, log_ratios = importance.log_ratios(fit, rng.standard_normal(shape))
    thetas, log_ratios = thetas[np.isfinite(log_ratios)], log_ratios[np.isfinite(log_ratios)]
    chosen = np.arange(count)
    if log_ratios.std() >= importance.LEVEL:
        log_weights, pareto_k = smooth_weights(log_ratios)
        if not pareto_k <= importance.MAX_PARETO_K:
            refusal = Finding(
                "not_resampled",
                f"The Pareto k is {float(pareto_k):.2f}, above {importance.MAX_PARETO_K}, so "
                "resampling is not reliable and these are q's own draws.",
                "Use correct=True instead.",
                size=float(pareto_k),
            )
            return fit.but(draws=Draws(_own_draws(fit, rng), findings=(refusal,)))
        # Systematic resampling repeats a draw no more often than its weight demands.
        edges = np.cumsum(np.exp(log_weights))
        levels = (rng.random() + chosen) / count
        chosen = rng.permutation(np.searchsorted(edges / edges[-1], levels))
    return fit.but(draws=Draws(fit.target.complete(thetas[chosen], rng), {}, {"resampled": 1}))


@untimed()
def _own_draws(fit: Fit, rng: np.random.Generator) -> np.ndarray:
    return fit.target.complete(fit.sample(_length(fit.request) * fit.request.chains, rng), rng)


def _owners(modes: tuple[Gaussian, ...], thetas: np.ndarray) -> np.ndarray:
    """Give each draw to one mode, so that no mass is counted twice."""
    gaps = [(((thetas - q.mean) / q.sd) ** 2 / 2 + np.log(q.sd)).sum(axis=1) for q in modes]
    return np.argmin(gaps, axis=0)


def _is_in(modes: tuple[Gaussian, ...], which: int, thetas: np.ndarray) -> np.ndarray:
    return _owners(modes, thetas) == which


def _mixed(
    runs: list[ShortChains], shares: np.ndarray, request: Request, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the draws and their statistics, one long chain after the other."""
    length, chains = _length(request), request.chains
    each = -(-length * chains // min(x.count for x in runs))
    modes = np.searchsorted(shares.cumsum()[:-1], (np.arange(length) + 0.5) / length)
    modes = rng.permuted(np.tile(modes, (chains, 1)), axis=1)
    arrays: dict[str, np.ndarray] = {}
    for name in ("draws", *STATS):
        for i, short in enumerate(runs):
            own = end_to_end(short.kept(name, each), chains)[:, :length]
            if arrays.setdefault(name, own) is not own:
                arrays[name][modes == i] = own[modes == i]
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in arrays.items()}


def _shared(fit: Fit, shares: np.ndarray) -> Finding:
    column = int((np.ptp([q.mean for q in fit.modes], axis=0) / fit.modes[0].sd).argmax())
    listed = ", ".join(f"{x:.0%}" for x in sorted(shares[shares > 0.01], reverse=True))
    name = fit.graph.label_at(column)
    return Finding(
        "mode_shares",
        f"The posterior has several modes, which differ most in {name!r}. They have {listed} of "
        "its mass and of the draws, so a mean may lie between them.",
        variable=name,
    )
