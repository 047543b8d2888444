"""The beet posterior in NumPyro, with all that no free parameter touches computed once."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

MEDIANS = np.array([3.5, 100, 300, 0.15, 900, 0.4, 0.2, 0.2, 0.2])
SPREADS = np.array([0.3, 0.4, 0.3, 0.4, 0.3, 0.4, 0.5, 0.5, 0.5])


def main(data: Any, start: Any, chains: int, warm_up: int, draws: int, folder: str) -> None:
    """Save the draws and the seconds of five runs, after one that compiles."""
    import numpyro
    from numpyro.distributions import LogNormal
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.enable_x64()
    clock, day = np.array(data["thermal_time"]), np.array(data["day"]) - 1
    log_clock, warmth = np.log(clock.clip(1e-100)), np.diff(clock).clip(1e-9)
    green = 1 - np.asarray(ndtr((log_clock - np.log(3000)) / 0.4))
    light = 0.95 * 0.48 * np.array(data["radiation"])
    observed = np.array([data["leaf"], data["root"], data["lai"]])

    def model() -> None:
        values = numpyro.sample("values", LogNormal(np.log(MEDIANS), SPREADS))
        rue, mass_per_area, emergence, share_end, median, spread = values[:6]
        share = 0.9 + (share_end - 0.9) * ndtr((log_clock[:-1] - jnp.log(median)) / spread)
        most = rue * light * jnp.clip((clock[1:] - emergence) / warmth, 0, 1)

        def grow(leaf: Any, today: Any) -> tuple[Any, Any]:
            made = today[0] * (1 - jnp.exp(today[1] * leaf))
            return leaf + today[2] * made, made

        made = jax.lax.scan(grow, 1.0, (most, -0.7 / mass_per_area * green[:-1], share))[1]
        before = np.arange(len(light)) < day[:, None]
        leaf, root = 1 + before @ (share * made), before @ ((1 - share) * made)
        medians = jnp.stack([leaf, root, leaf * green[day] / mass_per_area])
        numpyro.sample("data", LogNormal(jnp.log(medians), values[6:, None]), obs=observed)

    def chain(key: Any) -> Any:
        first = init_to_value(values={"values": jnp.array(start)})
        kernel = NUTS(model, dense_mass=True, init_strategy=first)
        sampler = MCMC(kernel, num_warmup=warm_up, num_samples=draws // chains, progress_bar=False)
        sampler.run(key)
        return sampler.get_samples()["values"]

    every = jax.pmap(chain) if chains <= jax.device_count() else jax.jit(jax.vmap(chain))
    found, seconds = [], []
    for seed in range(6):
        keys, began = jax.random.split(jax.random.PRNGKey(seed), chains), time.perf_counter()
        found.append(np.asarray(every(keys)))
        seconds.append(time.perf_counter() - began)
    np.savez(f"{folder}/numpyro.npz", draws=found[1:], seconds=seconds[1:])
