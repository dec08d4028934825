"""Time and peak memory on large models, from a built model to 4000 draws, in fresh processes.

On the logistic model nutpie is run for a tenth of its draws and of its tuning, on two chains, and
its sampling time is scaled up. Compiler caches are left as they are.

    python examples/benchmarks/scale.py [--extras-python PYTHON] [--only logistic rows groups loss]
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import large_models
import speed

SHORT_DRAWS, SHORT_TUNE, FULL_TUNE = 100, 40, 400


def run_here(name, method):
    model, notes = large_models.build(name), {}
    if method == "nutpie, short":
        import nutpie

        started = time.perf_counter()
        compiled = nutpie.compile_pymc_model(model)
        compiling = time.perf_counter() - started
        idata = nutpie.sample(
            compiled, draws=SHORT_DRAWS, tune=SHORT_TUNE, chains=2, seed=0, progress_bar=False
        )
        sampling = time.perf_counter() - started - compiling
        warmup, kept = (
            x["n_steps"].sum().item() for x in (idata.warmup_sample_stats, idata.sample_stats)
        )
        # A full run has four chains. Its later steps are taken to cost what the kept draws did.
        steps = 2 * (warmup + kept / SHORT_DRAWS * (1000 + FULL_TUNE - SHORT_TUNE))
        seconds = compiling + sampling * steps / (warmup + kept)
        notes = {"steps per draw": kept / (2 * SHORT_DRAWS), "measured": compiling + sampling}
    else:
        sample = speed.sampler(method) if method in ("Laplace", "nutpie") else gvi_sampler(method)
        with model:
            started = time.perf_counter()
            idata = sample(model)
            seconds = time.perf_counter() - started
        notes = {"converged": idata.posterior.attrs.get("converged")}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({"seconds": seconds, "peak GB": peak} | notes))


def gvi_sampler(method):
    import pymc_gvi as gvi

    options = {"loss": gvi.BetaLoss(1.25)} if "robust" in method else {}
    options |= {"starts": 1} if "one start" in method else {}
    return lambda model: gvi.sample(model=model, random_seed=0, progressbar=False, **options)


def seconds(name, method, python=sys.executable):
    command = [python, __file__, "--child", name, method]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    result = json.loads(output.splitlines()[-1])
    print(f"{name:22} {method:18}", {k: x and round(x, 2) for k, x in result.items()}, flush=True)
    return result["seconds"]


def main(parts, extras_python):
    if "logistic" in parts:
        name = "logistic-100000-50"
        ours = seconds(name, "GVI")
        seconds(name, "Laplace", extras_python)  # to warm its cache
        print(f"Laplace over GVI: {seconds(name, 'Laplace', extras_python) / ours:.1f}")
        print(f"nutpie over GVI: {seconds(name, 'nutpie, short') / ours:.1f}")
    if "rows" in parts:
        small, large = (seconds(f"logistic-{n}-20", "robust") for n in (10**5, 10**6))
        print(f"ten times the rows: {large / small:.1f}")
    if "groups" in parts:
        small, large = (seconds(f"groups-{n}", "GVI") for n in (1000, 10_000))
        print(f"ten times the groups: {large / small:.1f}")
        print(f"nutpie over GVI: {seconds('groups-10000', 'nutpie') / large:.1f}")
    if "loss" in parts:
        for name in ("logistic-200-3", "logistic-100000-20", "groups-100"):
            plain, robust = (seconds(name, x) for x in ("one start", "robust, one start"))
            print(f"robust over log loss: {robust / plain:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = ["logistic", "rows", "groups", "loss"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--extras-python", default=sys.executable)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_here(*options.child)
    else:
        main(options.only, options.extras_python)
