"""Development, with vernalisation and day length (the manual's "Phenological development").

| state | unit | meaning |
|---|---|---|
| stage | | −0.1 at sowing, 0 at emergence, 1 at anthesis and DVSEND at maturity |
| VERN | days | vernalisation since emergence |
| day_advance, two_day_advance | | the rise of DVS in the last day, and in the last two |
| since_emergence, since_anthesis, since_maturity | days | the time spent after each of these |

The stage goes on rising after maturity, so that a filter can move it both ways. DVS is the stage
up to DVSEND. The exact mode loses what is left of the day at each change of phase, and the
continuous mode spends it in the next phase.

The exact mode reads the tables of partitioning and death at the morning's DVS. The continuous mode
averages them over the stages of today and the two days before. The middle of those is half a day
before this morning, which makes up for the half day that the exact mode loses, on average.

PCSE dates an event on the first morning after it, and a date stands for its noon. The continuous
mode gives the same dates on average, so that thermal sums which were fitted to dates hold in PCSE.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from plantjax.core.draw import Draw
from plantjax.core.exceptions import InputError
from plantjax.core.model import Outputs, State, parameter, table
from plantjax.core.tables import Table
from plantjax.models.wofost.process import POSITIVE, Process, Stages, once, ratio

SOWN = -0.1
_SLOWEST = 1e-6  # a day: a phase that stood quite still would end with a jump
_NARROWEST = 1e-4  # of the stages over which a table is averaged
_EVENTS = ("emergence", "anthesis", "maturity")
_HALF_DAY = 0.5
_USUAL_WARMTH = 15.0  # °Cd a day, which turns the way to an event into about so many days


def _sown(crop: Any) -> bool:
    return crop.start_at == "sowing"


def _photoperiodic(crop: Any) -> bool:
    return crop.IDSL >= 1


def _vernalising(crop: Any) -> bool:
    return crop.IDSL >= 2


class Development(NamedTuple):
    """One day's development."""

    state: State
    stages: Stages
    emerged: Array  # the part of the day that comes after emergence
    mature: Array  # the part of the day that comes after maturity


class Phenology(Process):
    TSUMEM: float = parameter(
        1.0, bounds=POSITIVE, unit="°Cd", doc="thermal time from sowing to emergence", needed=_sown
    )
    TBASEM: float = parameter(0.0, unit="°C", doc="base temperature for emergence", needed=_sown)
    TEFFMX: float = parameter(
        0.0, unit="°C", doc="highest effective temperature for emergence", needed=_sown
    )
    TSUM1: float = parameter(bounds=POSITIVE, unit="°Cd", doc="from emergence to anthesis")
    TSUM2: float = parameter(bounds=POSITIVE, unit="°Cd", doc="from anthesis to DVS 2")
    DTSMTB: Table = table(bounds=POSITIVE, unit="°C", doc="daily thermal time, by temperature")
    DVSI: float = parameter(0.0, doc="first stage, if the start is at emergence")
    DVSEND: float = parameter(2.0, bounds=(1, None), doc="stage at maturity")
    IDSL: float = parameter(
        bounds=(0, 2), doc="0: temperature alone; 1: and day length; 2: and vernalisation"
    )
    DLO: float = parameter(1.0, unit="h", doc="optimum day length", needed=_photoperiodic)
    DLC: float = parameter(0.0, unit="h", doc="critical day length", needed=_photoperiodic)
    VERNBASE: float = parameter(0.0, unit="days", doc="base vernalisation", needed=_vernalising)
    VERNSAT: float = parameter(0.0, unit="days", doc="full vernalisation", needed=_vernalising)
    VERNDVS: float = parameter(0.0, doc="stage at which vernalisation ends", needed=_vernalising)
    VERNRTB: Table = table(
        [0, 1], [0, 0], bounds=POSITIVE, doc="vernalisation, by temperature", needed=_vernalising
    )
    development_sd: float = parameter(0.0, bounds=POSITIVE, doc="daily noise on development")

    def check_phenology(self) -> None:
        if _sown(self) and self.TEFFMX <= self.TBASEM:
            raise InputError(f"TEFFMX ({self.TEFFMX:g}) must be above TBASEM ({self.TBASEM:g})")
        if not _sown(self) and not SOWN <= self.DVSI < self.DVSEND:
            raise InputError(
                f"DVSI ({self.DVSI:g}) must be at least {SOWN}, and below DVSEND ({self.DVSEND:g})"
            )
        if _photoperiodic(self) and (self.DLO == self.DLC or min(self.DLO, self.DLC) < 0):
            raise InputError(
                f"with IDSL = {self.IDSL:g}, DLO ({self.DLO:g}) and DLC ({self.DLC:g}) must be "
                "two different day lengths"
            )

    def initial_phenology(self) -> State:
        state = {"stage": SOWN if _sown(self) else self.DVSI, "VERN": 0.0}
        state |= {f"since_{event}": 0.0 for event in _EVENTS}
        return state if self.exact else state | {"day_advance": 0.0, "two_day_advance": 0.0}

    def has_emerged(self, state: State) -> Array | bool:
        return state["stage"] >= 0 if _sown(self) else True

    def dvs(self, state: State) -> Array:
        return jnp.minimum(state["stage"], self.DVSEND)

    def events(self, state: State) -> Outputs:
        """About the days since PCSE's date of each, and exactly so from the day before it."""
        so_far = self._thermal_sum(state["stage"])
        numbers, delay = {}, _HALF_DAY
        for event, stage in self._event_stages().items():
            # PCSE waits for the next morning at each change of phase that it has to work out.
            if not self.exact and (_sown(self) or event != "emergence"):
                delay += _HALF_DAY
            to_come = jnp.maximum(self._thermal_sum(stage) - so_far, 0) / _USUAL_WARMTH
            numbers[event] = state[f"since_{event}"] - to_come - delay
        return numbers

    def development(
        self, state: State, tmean: Array, photoperiod: Array, in_field: Array, draw: Draw
    ) -> Development:
        """`in_field` is 1 on a day that the crop spends in the field, and else 0."""
        noise = draw.lognormal("development", 1.0, self.development_sd)
        warmth = self._thermal_time(tmean) * noise
        by_day_length = self._day_length_factor(photoperiod)
        unvernalised = warmth * self._vernalisation_factor(state["VERN"]) * by_day_length
        forced = jnp.where(_vernalising(self), jnp.minimum(self.VERNDVS, 1), 1)

        stage, left = state["stage"], in_field
        if _sown(self):
            effective = jnp.clip(tmean - self.TBASEM, 0, self.TEFFMX - self.TBASEM) * noise
            stage, left = self._phase(stage, left, -SOWN * effective / self.TSUMEM, 0, 0)
        emerged = left
        stage, left = self._phase(stage, left, unvernalised / self.TSUM1, forced, 1)
        stage, left = self._phase(stage, left, warmth * by_day_length / self.TSUM1, 1, 1)
        flowered = left
        stage, mature = self._phase(stage, left, warmth / self.TSUM2, self.DVSEND, self.DVSEND)
        stage += mature * warmth / self.TSUM2

        later = {"stage": stage, "VERN": state["VERN"] + emerged * self.VERNRTB(tmean)}
        later |= self._times_since(state, (emerged, flowered, mature))
        first = last = self.dvs(state)
        if not self.exact:
            advance = self.dvs(later) - first
            later |= {"day_advance": advance, "two_day_advance": state["day_advance"] + advance}
            first -= state["two_day_advance"]
            last = jnp.maximum(self.dvs(later), first + _NARROWEST)
        return Development(
            state=later, stages=once(Stages(first, last)), emerged=emerged, mature=mature
        )

    def _event_stages(self) -> dict[str, Any]:
        emergence = 0.0 if _sown(self) else SOWN
        return dict(zip(_EVENTS, (emergence, 1.0, self.DVSEND), strict=True))

    def _thermal_sum(self, stage: Any) -> Array:
        """From emergence to a stage."""
        before = self.TSUMEM / -SOWN if _sown(self) else self.TSUM1
        vegetative = before * jnp.minimum(stage, 0) + self.TSUM1 * jnp.clip(stage, 0, 1)
        return vegetative + self.TSUM2 * jnp.maximum(stage - 1, 0)

    def _times_since(self, state: State, parts: tuple[Array, ...]) -> State:
        """`parts` of the day come after each event. These times go on after a harvest too."""
        later = {}
        for (event, stage), part in zip(self._event_stages().items(), parts, strict=True):
            began = True if _sown(self) else state["since_emergence"] > 0
            passed = began & (state["stage"] >= stage)
            later[f"since_{event}"] = state[f"since_{event}"] + jnp.where(passed, 1, part)
        return later

    def _phase(
        self, stage: Array, left: Array, rate: Array, until: Any, limit: Any
    ) -> tuple[Array, Array]:
        """Develop `until` a stage, in what is `left` of the day. Also what is left after that."""
        if self.exact:
            spent = self.days_until(until - stage, rate, left)
            return jnp.where(spent > 0, jnp.minimum(stage + rate, limit), stage), left - spent
        rate = jnp.maximum(rate, _SLOWEST)
        spent = self.days_until(until - stage, rate, left)
        return once((stage + spent * rate, left - spent))

    def _thermal_time(self, tmean: Array) -> Array:
        """A temperature sum can be exactly TSUM1, and then rounding decides the day of anthesis.

        So the exact mode interpolates from the knot on the left, which rounds as PCSE does.
        """
        if not self.exact:
            return self.DTSMTB(tmean)
        knots = list(zip(self.DTSMTB.x, self.DTSMTB.y, strict=True))
        warmth = knots[0][1]
        for (left, first), (right, last) in pairwise(knots):
            within = first + once((last - first) / (right - left) * (tmean - left))
            warmth = jnp.where(tmean > left, within, warmth)
        return jnp.where(tmean >= knots[-1][0], knots[-1][1], warmth)

    def _day_length_factor(self, photoperiod: Array) -> Array:
        """For a short-day crop the optimum is less than the critical length."""
        span = jnp.where(_photoperiodic(self), self.DLO - self.DLC, 1)
        return jnp.where(_photoperiodic(self), jnp.clip((photoperiod - self.DLC) / span, 0, 1), 1)

    def _vernalisation_factor(self, days: Array) -> Array:
        share = ratio(days - self.VERNBASE, self.VERNSAT - self.VERNBASE, 1)
        return jnp.where(_vernalising(self), jnp.clip(share, 0, 1), 1)
