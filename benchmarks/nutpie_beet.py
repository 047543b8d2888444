"""The beet posterior in PyMC, compiled by Numba and sampled by nutpie.

All that no free parameter touches is computed once. This file imports nothing of plantjax, because
Numba needs an older NumPy, and so an environment of its own.
"""

import time
from typing import Any

import numpy as np
from scipy.special import ndtr

ADAPTATIONS = ("low_rank", "diag")


def main(
    data: Any, start: Any, chains: int, warm_up: int, draws: int, folder: str, priors: Any
) -> None:
    """For each adaptation, save the draws and the seconds of five runs, after one that is not."""
    import nutpie

    with _model(data, *map(np.array, priors)) as model:
        compiled = nutpie.compile_pymc_model(
            model, initial_points={"log_values": np.log(start)}, jitter_rvs=set()
        )
    for adaptation in ADAPTATIONS:
        found, seconds = [], []
        for seed in range(6):
            began = time.perf_counter()
            trace = nutpie.sample(
                compiled,
                draws=draws // chains,
                tune=warm_up,
                chains=chains,
                cores=chains,
                seed=seed,
                adaptation=adaptation,
                save_warmup=False,
                progress_bar=False,
            )
            seconds.append(time.perf_counter() - began)
            found.append(np.exp(trace.posterior["log_values"].to_numpy()))
        np.savez(f"{folder}/nutpie_{adaptation}.npz", draws=found[1:], seconds=seconds[1:])


def _model(data: Any, medians: np.ndarray, spreads: np.ndarray) -> Any:
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    clock, day = np.array(data["thermal_time"]), np.array(data["day"]) - 1
    log_clock, warmth = np.log(clock.clip(1e-100)), np.diff(clock).clip(1e-9)
    green = 1 - ndtr((log_clock - np.log(3000)) / 0.4)
    light = 0.95 * 0.48 * np.array(data["radiation"])
    before = (np.arange(len(light)) < day[:, None]).astype(float)
    observed = np.array([data["leaf"], data["root"], data["lai"]])

    def grow(most: Any, shade: Any, share: Any, leaf: Any) -> Any:
        return leaf + share * most * (1 - pt.exp(shade * leaf))

    with pm.Model() as model:
        values = pt.exp(pm.Normal("log_values", np.log(medians), spreads))
        rue, mass_per_area, emergence, share_end, median, spread = (values[i] for i in range(6))
        shifted = pm.math.invprobit((log_clock[:-1] - pt.log(median)) / spread)
        share = 0.9 + (share_end - 0.9) * shifted
        most = rue * light * pt.clip((clock[1:] - emergence) / warmth, 0, 1)
        shade = -0.7 / mass_per_area * green[:-1]
        first = pt.ones(1)
        later = pytensor.scan(grow, [most, shade, share], [first[0]], return_updates=False)
        leaves = pt.concatenate([first, later])
        root = before @ ((1 - share) * most * (1 - pt.exp(shade * leaves[:-1])))
        outputs = pt.stack([leaves[day], root, leaves[day] * green[day] / mass_per_area])
        pm.Normal("data", pt.log(outputs), values[6:, None], observed=np.log(observed))
    return model
