"""Fitting each group of units on its own, thousands at a time.

A method that takes a stack fits hundreds of groups in each batch. Any other runs once for each
group, through programs that all groups share and, on an accelerator, in lockstep. Either way the
pieces are shared among the cores, devices and machines, and each is checkpointed.
Every group has the run's seed, as it would have alone.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from plantjax.bayes.prior import PriorDraws
from plantjax.core.exceptions import InputError
from plantjax.estimation.stacks import Fits
from plantjax.methods import PriorForm
from plantjax.runtime.batching import map_in_lockstep
from plantjax.runtime.checkpoints import checkpointed
from plantjax.runtime.parallel import (
    CORES,
    Arrays,
    across_machines,
    devices,
    machines,
    on_device,
    packed,
    unpacked,
)
from plantjax.runtime.trace_cache import signature
from plantjax.runtime.widths import batcher_size, stack_size
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Outcome
from plantjax.workflows.each.gathering import NO_DATA, SingleFit, gathered
from plantjax.workflows.each.grouping import Partition

_NUMERICAL_ERRORS = (np.linalg.LinAlgError, ArithmeticError)


class Piece(NamedTuple):
    groups: np.ndarray
    padded: int = 0


@dataclasses.dataclass(frozen=True)
class SeparateFits:
    """A method with its options. `label` tells it from any other, for the checkpoints."""

    method: Callable[..., Any]
    takes_stacks: bool
    label: str
    prior_draws: PriorDraws | None = (
        None  # a saved posterior, of which each group takes its own part
    )

    def __call__(
        self,
        inference: InferenceProblem,
        of_unit: np.ndarray,
        names: Sequence[str],
        seed: int,
        progress: Progress,
    ) -> Outcome:
        partition = Partition(inference, of_unit)
        done, processes = 0, machines()
        model = cache(partial(signature, jax.tree.structure(inference.dataset)))
        if self.takes_stacks:
            pieces = [Piece(*stack) for stack in partition.stacks(stack_size())]
        else:
            pieces = [Piece(group) for group in partition.fullest_first()[:, None]]

        # The fullest goes alone, so that an error in the config is raised once, and at once.
        width, lead = (1, 0) if self.takes_stacks else (batcher_size(), min(len(pieces), 1))

        def run(first: int) -> Arrays:
            nonlocal done
            progress("fitting each", min(done * processes, partition.count), partition.count)
            some, strict = pieces[first : first + width if first else 1], not first
            one = partial(self._run, partition, seed=seed, model=model, strict=strict)
            with on_device(None if self.takes_stacks else first // width // processes):
                answers = map_in_lockstep(one, some, width)
            done += sum(len(piece.groups) for piece in some)
            return [np.frombuffer(packed(answers), np.uint8)]

        threads = CORES if width == 1 else len(devices())
        bundles = across_machines(run, range(lead))
        bundles += across_machines(run, range(lead, len(pieces), width), threads)
        answers = (answer for (bundle,) in bundles for answer in unpacked(bundle.tobytes()))
        parts = [(piece.groups, answer) for piece, answer in zip(pieces, answers, strict=True)]
        for group in np.flatnonzero(partition.observations == 0)[:, None]:
            parts.append((group, list(Fits.failed(1, partition.places(group).size, NO_DATA))))
        return gathered(partition, parts, names, self.takes_stacks, seed)

    def _run(
        self, partition: Partition, piece: Piece, seed: int, model: Callable[[], str], strict: bool
    ) -> Arrays:
        groups, places = piece.groups, partition.places(piece.groups)
        inference = partition.stack(*piece) if self.takes_stacks else partition.alone(groups[0])
        own = self._prior(places[0])

        def compute() -> Arrays:
            try:
                if self.takes_stacks:
                    return list(self.method(inference, seed=seed))
                outcome = self.method(inference, seed=seed, progress=silent, **own)
                return SingleFit.arrays(inference, outcome)
            except (*_NUMERICAL_ERRORS, InputError) as error:
                if isinstance(error, InputError) and (strict or self.takes_stacks):
                    raise
                if len(groups) == 1:
                    return list(Fits.failed(1, places.size, f"The fit broke down: {error}."))
            halves = (piece._replace(groups=half) for half in np.array_split(groups, 2))
            parts = [self._run(partition, half, seed, model, False) for half in halves]
            return [np.concatenate(pair) for pair in zip(*parts, strict=True)]

        def inputs() -> Any:
            space = inference.space
            numbers = space.index, space.lower, space.upper, space.start, space.members
            texts = self.label, model(), repr(space.coordinates), repr(inference.names)
            return texts, seed, inference.dataset, inference.observations, numbers, own

        return checkpointed(compute, inputs, always=True)

    def _prior(self, places: np.ndarray) -> dict[str, PriorDraws]:
        if self.prior_draws is None:
            return {}
        columns = np.flatnonzero(np.isin(self.prior_draws.places, places))
        own = PriorDraws(
            np.searchsorted(places, self.prior_draws.places[columns]),
            self.prior_draws.values[:, columns],
        )
        return {PriorForm.DRAWS.value: own} if len(columns) else {}
