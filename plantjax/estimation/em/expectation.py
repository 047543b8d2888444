"""The E-steps of SMC-EM and MCMC-EM. Each draws paths given the data, in batches.

SMC (Trevezas and Cournède 2013): run a particle filter, and trace the ancestry of its particles.
MCMC (Trevezas, Malefaki and Cournède 2014): advance Metropolis–Hastings chains on the draws.

Departures: independent filters are pooled. The chains move a whole season at once, in place of
one hidden value at a time, and very uneven filters give way to tempering (`crank_nicolson`).
A batch has a fixed size, so that a sample grows without compiling anything.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from plantjax.estimation.em.crank_nicolson import CrankNicolson, adapt_step_size
from plantjax.estimation.em.replay import joined, path_length
from plantjax.estimation.laplace_objective import LAPLACE
from plantjax.estimation.particle_objective import PARTICLE_FILTER
from plantjax.filters.resampling import Weights
from plantjax.filters.smoothing import lineages
from plantjax.likelihoods.laplace.proposal import LaplaceProposal, laplace_proposal
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.inference_problem import InferenceProblem, Job

_PATHS, _PARTICLES = 128, 4096  # in a batch
_MANY_UNITS = 32  # beyond which a batch is a quarter of that
FEWEST_BATCHES, _MOST_BATCHES = 4, 256
_MOST_CELLS = 15_000_000  # in a sample, unless the smallest is larger
FEWEST_STAGES, _MOST_STAGES = 32, 512
_MOST_WORK = 1024  # stages, over all the batches of a sample
# The sds of a batch's log-likelihood at which to temper, and to temper more slowly.
_DEGENERATE, _UNEVEN = 1.5, 1.2
_FEWEST_MOVES, _MOST_MOVES = 3, 60


class Sample(NamedTuple):
    """Weighted paths, and each batch's unbiased estimate of each unit's likelihood."""

    noise: Float[np.ndarray, "batches units paths draws"]
    log_weights: Float[np.ndarray, "batches units"]
    log_likelihoods: Float[np.ndarray, "batches units"]
    related: int  # the axis along which paths are not independent

    @property
    def weights(self) -> Float[np.ndarray, "batches units paths"]:
        """They sum to 1 in each unit."""
        shares = Weights.of(self.log_weights.T).shares.T
        paths = self.noise.shape[2]
        return np.repeat(shares[..., None] / paths, paths, axis=2)

    @property
    def log_likelihood(self) -> float:
        return float(Weights.of(self.log_likelihoods.T).log_mean.sum())

    @property
    def log_likelihood_se(self) -> float:
        if not np.isfinite(self.log_likelihood):
            return np.inf
        # The weights' own variance stops growing once a single batch has them all.
        logs = np.maximum(self.log_likelihoods, self.log_likelihoods.max(axis=0) - 30)
        return float(np.sqrt((logs.var(axis=0, ddof=len(logs) > 1) / Weights.of(logs.T).ess).sum()))

    @property
    def log_likelihood_sd(self) -> float:
        """The sd of one batch's log-likelihood, for a typical unit."""
        return float(np.maximum(self.log_likelihoods, -1e30).std(axis=0).mean())

    def covariance_of_mean(self, table: np.ndarray) -> Float[np.ndarray, "units n n"]:
        """The Monte Carlo covariance of the weighted mean of a table [batches, units, paths, n]."""
        # Each filter or chain counts alike in the spread, which would vanish if one had all weight.
        means = table.mean(self.related, keepdims=True)
        apart = means - means.mean(axis=(0, 2), keepdims=True)
        squares = (self.weights.sum(self.related, keepdims=True) ** 2).sum(axis=(0, 2))
        factors = squares / (apart.shape[2 - self.related] - 1)
        return (apart.mT @ apart).sum(axis=0) * factors[:, None, None]

    def extended(self, more: "Sample") -> "Sample":
        return self._replace(
            noise=np.concatenate([self.noise, more.noise]),
            log_weights=np.concatenate([self.log_weights, more.log_weights]),
            log_likelihoods=np.concatenate([self.log_likelihoods, more.log_likelihoods]),
        )

    def first(self, batches: int) -> "Sample":
        return self._replace(
            noise=self.noise[:batches],
            log_weights=self.log_weights[:batches],
            log_likelihoods=self.log_likelihoods[:batches],
        )


class Sampler(ABC):
    """Called with the parameters' values and a number of batches, it gives a `Sample`."""

    def __init__(self, inference: InferenceProblem, seed: int) -> None:
        self.inference, self.seed, self.calls = inference, seed, 0
        self.paths = _PATHS // 4 if inference.dataset.units > _MANY_UNITS else _PATHS
        self.width = batch_width(inference.dataset.units, self.paths)
        shape = inference.dataset.units, self.paths, path_length(inference.dataset)
        check_size("batches × units × paths × draws", 2 * FEWEST_BATCHES, *shape)
        self.most_batches = int(
            np.clip(_MOST_CELLS // np.prod(shape), FEWEST_BATCHES, _MOST_BATCHES)
        )

    @abstractmethod
    def __call__(self, values: np.ndarray, batches: int) -> Sample: ...

    @property
    @abstractmethod
    def diagnostics(self) -> dict[str, Any]: ...

    def retuned(self, values: np.ndarray, sample: Sample) -> Sample:
        """The sample or, if its weights are too uneven, another after some tuning."""
        return sample

    def _jobs(self, values: np.ndarray) -> Job:
        self.calls += 1
        keys = noise.unit_keys(
            self.seed, self.inference.dataset.units, type(self).__name__, self.calls
        )
        return self.inference.jobs(values, keys)

    def _proposals(self, values: np.ndarray) -> LaplaceProposal:
        return batched(_proposal, self.inference.dataset, self._jobs(values), self.width)


class SmcSampler(Sampler):
    """Sequential importance sampling with resampling (Trevezas and Cournède 2013).

    A batch is the lineages of one bootstrap filter, weighted by that filter's likelihood. The
    filters are independent, so their spread shows the Monte Carlo error. Where noise affects only
    much later data they are too uneven, and the sequence runs over `stages` of tempering instead.
    """

    def __init__(
        self, inference: InferenceProblem, seed: int, particles: int | None, stages: int = 0
    ) -> None:
        super().__init__(inference, seed)
        self.particles, self.stages = particles or _PARTICLES * self.paths // _PATHS, stages
        numbers = inference.dataset.structure.numbers_in_state
        check_size("particles × numbers in the state", self.particles, numbers)

    def __call__(self, values: np.ndarray, batches: int) -> Sample:
        dataset = self.inference.dataset
        tempering = (
            (self._proposals(values), np.full(dataset.units, self.stages)) if self.stages else ()
        )
        rows = ((self._jobs(values), *tempering) for _ in range(batches))
        jobs = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
        if self.stages:
            paths, log_likelihoods = batched(_temper, dataset, jobs, self.width, paths=self.paths)
        else:
            width = batch_width(dataset.units, self.particles)
            paths, log_likelihoods = batched(
                _filter, dataset, jobs, width, count=self.particles, paths=self.paths
            )
        log_likelihoods = log_likelihoods.reshape(batches, -1).astype(float)
        normals = paths.reshape(*log_likelihoods.shape, *paths.shape[1:])
        return Sample(
            noise=normals, log_weights=log_likelihoods, log_likelihoods=log_likelihoods, related=2
        )

    def retuned(self, values: np.ndarray, sample: Sample) -> Sample:
        while self.stages < _MOST_STAGES and sample.log_likelihood_sd > (
            _UNEVEN if self.stages else _DEGENERATE
        ):
            self.stages = 2 * self.stages or FEWEST_STAGES
            self.most_batches = min(self.most_batches, max(_MOST_WORK // self.stages, 8))
            sample = self(values, len(sample.noise))
        return sample

    @property
    def diagnostics(self) -> dict[str, Any]:
        if self.stages:
            return {"likelihood": "tempered importance sampling", "stages": self.stages}
        return {"likelihood": PARTICLE_FILTER, "particles": self.particles}


class McmcSampler(Sampler):
    """Markov chains on the draws (Trevezas, Malefaki and Cournède 2014), one for each path.

    They are kept as the Laplace proposal's normals, and so stay near equilibrium when the
    parameters move.
    """

    def __init__(self, inference: InferenceProblem, seed: int) -> None:
        super().__init__(inference, seed)
        dataset = inference.dataset
        self.shocks = np.zeros((dataset.units, self.paths, path_length(dataset)), dataset.dtype)
        self.step_size, self.accepted = np.ones(dataset.units), np.ones(dataset.units)

    def __call__(self, values: np.ndarray, batches: int) -> Sample:
        proposals, draws = self._proposals(values), []
        for batch in range(batches + 1):
            moves = np.minimum(_FEWEST_MOVES / self.step_size**2, _MOST_MOVES).astype(int)
            inputs = (self._jobs(values), proposals, self.shocks, self.step_size, moves)
            self.shocks, self.accepted, *draw = batched(
                _run_chains, self.inference.dataset, inputs, self.width
            )
            if batch:
                draws.append(draw)
            else:  # a burn-in
                self.step_size = adapt_step_size(self.step_size, self.accepted)
        paths, log_likelihoods = (np.array(table) for table in zip(*draws, strict=True))
        return Sample(
            noise=paths,
            log_weights=np.zeros(log_likelihoods.shape),
            log_likelihoods=log_likelihoods.astype(float),
            related=0,
        )

    @property
    def diagnostics(self) -> dict[str, Any]:
        return {
            "likelihood": LAPLACE,
            "chains": self.paths,
            "acceptance": float(self.accepted.mean()),
        }


def _proposal(dataset: Dataset, job: Job) -> LaplaceProposal:
    return laplace_proposal(dataset.ssm(job.unit, job.changes))


def _filter(dataset: Dataset, inputs: tuple[Job], count: int, paths: int) -> tuple[Array, Array]:
    (job,) = inputs
    *normals, log_likelihood = lineages(dataset.ssm(job.unit, job.changes), job.key, count, paths)
    return jax.vmap(joined, -1)(*normals), log_likelihood


def _temper(
    dataset: Dataset, inputs: tuple[Job, LaplaceProposal, Array], paths: int
) -> tuple[Array, Array]:
    job, proposal, stages = inputs
    kernel = CrankNicolson(dataset.ssm(job.unit, job.changes), proposal, job.key)
    moved, log_likelihood = kernel.temper((paths, path_length(dataset)), stages)
    return kernel.noise(moved), log_likelihood


def _run_chains(
    dataset: Dataset, inputs: tuple[Job, LaplaceProposal, Array, Array, Array]
) -> tuple[Array, ...]:
    job, proposal, *chains = inputs
    kernel = CrankNicolson(dataset.ssm(job.unit, job.changes), proposal, job.key)
    moved, accepted, log_likelihood = kernel.run_chains(*chains)
    return moved.shocks, accepted, kernel.noise(moved), log_likelihood
