"""Roots of covariances, and regressions on them, in JAX. The covariances may be singular."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def root(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """R with R Rᵀ = covariance, which may be singular and may mix very different scales."""
    if not len(covariance):
        return covariance
    uncertain = jnp.diag(covariance) > 0
    sds = jnp.sqrt(jnp.where(uncertain, jnp.diag(covariance), 1))
    return jnp.where(uncertain, sds, 0)[:, None] * _symmetric_root(covariance / sds / sds[:, None])


def regression_slopes(cross: Array, covariance: Float[Array, "n n"], dtype: Any) -> Array:
    """cross · covariance⁻¹. A direction whose variance is only rounding is left out."""
    uncertain = jnp.diag(covariance) > 0
    scales = jnp.where(uncertain, jax.lax.rsqrt(jnp.diag(covariance)), 0)
    negligible = max(1e-8, 100 * jnp.finfo(dtype).eps.item())
    inverse = jnp.linalg.pinv(covariance * scales * scales[:, None], negligible, hermitian=True)
    return (cross * scales) @ inverse * scales


@jax.custom_jvp
def _symmetric_root(matrix: Array) -> Array:
    eigenvalues, axes = jnp.linalg.eigh(matrix)
    return (axes * jnp.sqrt(jnp.maximum(eigenvalues, 0))) @ axes.T


@_symmetric_root.defjvp
def _symmetric_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """From R dR + dR R = dC. The derivative of `eigh` is NaN where eigenvalues repeat."""
    eigenvalues, axes = jnp.linalg.eigh(primals[0])
    roots = jnp.sqrt(jnp.maximum(eigenvalues, 0))
    sums = roots[:, None] + roots
    factors = jnp.where(sums > 1e-6, 1 / jnp.maximum(sums, 1e-6), 0)
    return (axes * roots) @ axes.T, axes @ (factors * (axes.T @ tangents[0] @ axes)) @ axes.T
