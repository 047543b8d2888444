"""Grains, pods or tubers (the manual's "Growth of stems, roots and storage organs").

| state | unit | meaning |
|---|---|---|
| WSO | kg/ha | storage organs, which never die |
"""

from jax import Array

from plantjax.core.model import State, parameter
from plantjax.models.wofost.process import POSITIVE, Process


class StorageOrgans(Process):
    SPA: float = parameter(bounds=POSITIVE, unit="ha/kg", doc="specific pod area")

    def initial_storage_organs(self, mass: Array) -> State:
        return {"WSO": mass}

    def storage_organs(self, state: State, growth: Array) -> State:
        return {"WSO": state["WSO"] + growth}

    def pod_area(self, state: State) -> Array:
        return state["WSO"] * self.SPA
