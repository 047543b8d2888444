"""From what a user asks for, be it a name, a callable or a dict, to a method with its options."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from plantjax import methods
from plantjax.core.exceptions import InputError
from plantjax.methods import Method
from plantjax.problem.config_parsing import checked_options
from plantjax.problem.problem import Problem
from plantjax.ssm.outcome import Outcome

MethodRequest = str | Callable[..., Any] | Mapping[str, Any]
"""A method's name, the user's own filter or estimator, or a dict of `method` and its options."""

# The keywords that plantjax reads itself. Any other goes to the user's callable unchanged.
_RESERVED = {"fit": ("bootstrap", "each"), "filter": ("particles", "each")}


class ConfiguredMethod(NamedTuple):
    """A method with the options that it is to run with."""

    method: Method
    options: dict[str, Any]
    replicates: int | None = None  # of a parametric bootstrap around the method

    def with_options(self, **options: Any) -> "ConfiguredMethod":
        return self._replace(options=self.options | options)

    @property
    def function(self) -> Callable[..., Outcome]:
        """Called as `function(inference, seed=…, progress=…)`."""
        function = self.method.function
        if self.replicates:
            from plantjax.estimation.parametric_bootstrap import with_bootstrap

            function = with_bootstrap(function, self.method.name, self.replicates)
        return partial(function, **self.options)


def unpack_request(request: MethodRequest | None) -> tuple[Any, dict[str, Any]]:
    """The name or callable, and any options that came with it in a dict."""
    options = {}
    if isinstance(request, Mapping):
        options = dict(request)
        if "method" not in options:
            raise InputError(
                'a method with options needs the key "method", as in { "method": "convolution", '
                f'"shrink": False }}, but this is {request!r}'
            )
        request = options.pop("method")
    if not (request is None or isinstance(request, str) or callable(request)):
        raise InputError(f"method: expected a name, a function or a class, not {request!r}")
    return request, options


def configure(
    problem: Problem, command: str, choice: str | Callable[..., Any], given: Mapping[str, Any]
) -> ConfiguredMethod:
    """The method with the options `given`, and any others of the config's that it takes.

    The config's section serves all methods, so only an option that is `given` can be refused.
    """
    if isinstance(choice, str):
        method = methods.named(kind_of(problem, command), choice)
    else:
        from plantjax.workflows.user_methods import user_method

        keywords = {key: given[key] for key in given if key not in _RESERVED[command]}
        given = {key: given[key] for key in given if key not in keywords}
        method = user_method(problem, command, choice, keywords)
    given = checked_options(command, given)
    for key in given:
        if not (method.takes(key) or key == "bootstrap"):
            raise InputError(f"the method {method.name!r} has no option `{key}`")
    options = dict(getattr(problem.config, command)) | given
    replicates = None if method.takes("bootstrap") else options.get("bootstrap")
    return ConfiguredMethod(method, method.select(options), replicates)


def refuse_bootstrap_of_sampler(configured: ConfiguredMethod) -> None:
    if configured.replicates and configured.method.is_sampler:
        raise InputError("a posterior has intervals of its own; leave `bootstrap` out")


def kind_of(problem: Problem, command: str) -> methods.Kind:
    """Which part of the registry serves `fit` or `filter` on this problem."""
    if command == "filter":
        return "filter"
    return "population" if problem.inference.population else "fit"
