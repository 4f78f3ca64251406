"""Semi-supervised adversarial training (WSCAT) and AutoAttack in JAX.

The public surface is `wscat_jax.losses`, `wscat_jax.attacks` and `wscat_jax.models`.
"""
