"""What a parameter is, apart from how its name is written.

An id is built where its parameter is declared. Its `name` is what users and stored results see:

    rue    emergence[north]    emergence[north][plot 7]    error.root.sd    model_error.days
    model_error.root.sd    random.rue.sd    random.rue.emergence.correlation
    random.rue.site.sd    random.rue.site.effect[north]    learned.component_1
"""

import re
from enum import Enum
from typing import NamedTuple, Self


class Role(Enum):
    """What a parameter describes. The value is the first word of its name."""

    MODEL = ""
    MEASUREMENT_ERROR = "error"
    MODEL_ERROR = "model_error"
    POPULATION = "random"
    LEARNED = "learned"  # a component of the uncertainty of the learned terms


_ROLES = {role.value: role for role in Role if role.value}


class ParameterId(NamedTuple):
    """A parameter, or one level of it."""

    owner: str  # a parameter of the model, or an output; empty for the model error's shape
    role: Role = Role.MODEL
    field: str = ""  # such as "sd"; empty for a parameter of the model
    qualifier: str = ""  # the other member of a correlated pair, or a grouping
    level: str | None = None  # of the columns that `per` names, or of a grouping
    group: str | None = None  # of the column that `each` names

    @classmethod
    def parse(cls, name: str) -> Self:
        """The id of a name that arrives as text. A single label in brackets is taken as a level."""
        parameter, level, group = name, None, None
        if name.endswith("]") and "[" in name:
            parameter, _, labels = name[:-1].partition("[")
            level, group = _level_and_group(labels)
        word, dot, rest = parameter.partition(".")
        if not (dot and word in _ROLES):
            return cls(parameter, level=level, group=group)
        owner, _, field = rest.rpartition(".")
        qualifier = ""
        if field == "correlation":
            owner, _, qualifier = owner.partition(".")
        return cls(owner, _ROLES[word], field, qualifier, level, group)

    @property
    def parameter(self) -> str:
        """The name without its level and group."""
        if self.role is Role.MODEL:
            return self.owner
        return ".".join(filter(None, (self.role.value, self.owner, self.qualifier, self.field)))

    @property
    def name(self) -> str:
        return self.parameter + self.brackets

    @property
    def brackets(self) -> str:
        """The level and the group, as they end the name."""
        level = "" if self.level is None else f"[{self.level}]"
        return level if self.group is None else f"{level}[{self.group}]"

    @property
    def label(self) -> str | None:
        """The group or, if there is none, the level."""
        return self.level if self.group is None else self.group

    @property
    def wider(self) -> Self:
        """The id without its `label`, whose value may serve for this one."""
        return self._replace(level=None) if self.group is None else self._replace(group=None)

    @property
    def is_error(self) -> bool:
        """Whether it belongs to the measurement error or to the model error."""
        return self.role in (Role.MEASUREMENT_ERROR, Role.MODEL_ERROR)

    @property
    def is_effect(self) -> bool:
        """Whether it is the random effect of a level, whose grouping is the `qualifier`."""
        return self.role is Role.POPULATION and self.field == "effect"

    @property
    def is_component(self) -> bool:
        return self.role is Role.LEARNED

    @property
    def is_model_error(self) -> bool:
        return self.role is Role.MODEL_ERROR

    @property
    def is_model_error_sd(self) -> bool:
        return self.is_model_error and self.field == "sd"

    @property
    def is_model_error_shape(self) -> bool:
        """Whether it is the `days`, `power` or `correlation`, which all the outputs share."""
        return self.is_model_error and not self.owner


def _level_and_group(labels: str) -> tuple[str, str | None]:
    """Split `north][plot 7`. A label may hold brackets of its own, in pairs."""
    for joint in re.finditer(r"\]\[", labels):
        level = labels[: joint.start()]
        if level.count("[") == level.count("]"):
            return level, labels[joint.end() :]
    return labels, None
