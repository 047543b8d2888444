"""Gradients by central differences, to check those of JAX."""


def differences(function, values, step=1e-6):
    """The slope in each of the named `values`. The step is relative."""

    def slope(name):
        above, below = (function(values | {name: values[name] * (1 + s)}) for s in (step, -step))
        return float(above - below) / (2 * step * values[name])

    return {name: slope(name) for name in values}
