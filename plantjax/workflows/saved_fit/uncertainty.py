"""Which parameters a simulation draws from a saved fit, and which it holds."""

from typing import Self

import numpy as np

from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.results.result import Result
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.workflows.saved_fit.prior import PriorFromFit


class SimulationPrior(PriorFromFit):
    """A simulation draws what the fit estimated, and new levels of such a parameter."""

    @classmethod
    def of(cls, inference: InferenceProblem, saved: Result | None) -> Self:
        """Measurement errors are held, since they change no trajectory. So are a population's
        correlations, since drawn ones may not be possible together.
        """
        space = inference.space
        effective = {*inference.dataset.structure.static_model.parameters}
        of_population = [own for own in space.column_ids if own.role is Role.POPULATION]
        effective.update(own.parameter for own in of_population if own.field != "correlation")
        effective.update(own.parameter for own in space.column_ids if own.is_model_error)
        effective.update(own.parameter for own in space.column_ids if own.is_component)
        names = saved.values if saved else {}
        with_levels = {own.parameter for own in map(ParameterId.parse, names) if own.brackets}
        parameters = [coordinate.parameter for coordinate in space.coordinates]
        has_effect = np.array([name in effective for name in parameters], bool)
        has_levels = np.array([name in with_levels for name in parameters], bool)
        plain = PriorFromFit(space, saved)
        drawn = has_effect & (plain.is_estimated | has_levels | plain.is_effect)
        starts = [coordinate.start for coordinate in space.coordinates]
        return cls(space, saved, held=np.where(drawn, np.nan, starts))

    @property
    def estimated(self) -> np.ndarray:
        """Which coordinates are drawn from the fit, and not from the config's prior."""
        return self.is_drawn & self.is_estimated

    @property
    def exists(self) -> bool:
        return bool(self.is_drawn.any())

    @property
    def notes(self) -> list[str]:
        is_new = self.is_drawn & ~self.is_estimated
        names = ", ".join(np.array(self.space.names)[is_new & ~self.is_effect])
        notes = [f"Drawn from the prior, since the fit never saw them: {names}."] if names else []
        return notes + self.notes_on_levels
