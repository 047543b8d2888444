"""Models with simulated data and an exact likelihood that owes nothing to plantjax.

`MODELS[name](seed)` is one data set, with its `problem()` and its exact `log_likelihood(values)`.
"""

from benchmarks.exact_models.age_classes import AgeClasses
from benchmarks.exact_models.base_temperature import BaseTemperature
from benchmarks.exact_models.calendar_years import CalendarYears
from benchmarks.exact_models.cutting import Cutting
from benchmarks.exact_models.data_set import DataSet
from benchmarks.exact_models.double_well import DoubleWell
from benchmarks.exact_models.event import Event
from benchmarks.exact_models.flowering import Flowering
from benchmarks.exact_models.frost import Frost
from benchmarks.exact_models.gompertz import Gompertz
from benchmarks.exact_models.kitagawa import Kitagawa
from benchmarks.exact_models.maize import Maize
from benchmarks.exact_models.ricker import Ricker
from benchmarks.exact_models.state_noise import StateNoise

MODELS: dict[str, type[DataSet]] = {
    "base_temperature": BaseTemperature,
    "maize": Maize,
    "cutting": Cutting,
    "calendar_years": CalendarYears,
    "gompertz": Gompertz,
    "age_classes": AgeClasses,
    "flowering": Flowering,
    "event": Event,
    "frost": Frost,
    "kitagawa": Kitagawa,
    "ricker": Ricker,
    "state_noise": StateNoise,
    "double_well": DoubleWell,
}
