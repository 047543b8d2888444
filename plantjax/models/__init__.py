"""The built-in models, by the names that configs use."""

from plantjax.core.model import Curve, Model
from plantjax.models.greenlab import GreenLab
from plantjax.models.leaf_appearance import LeafAppearance
from plantjax.models.lnas import Lnas
from plantjax.models.logistic import Logistic
from plantjax.models.lotka_volterra import LotkaVolterra
from plantjax.models.maize import Maize
from plantjax.models.soil_carbon import SoilCarbon
from plantjax.models.wofost import Wofost

MODELS: dict[str, type[Model | Curve]] = {
    "greenlab": GreenLab,
    "leaf_appearance": LeafAppearance,
    "lnas": Lnas,
    "logistic": Logistic,
    "lotka_volterra": LotkaVolterra,
    "maize": Maize,
    "soil_carbon": SoilCarbon,
    "wofost": Wofost,
}
