"""L∞ and L2 attacks on any classifier.

Images are floats [B, H, W, C] in [0, 1], or within other `bounds`. Labels are integers [B], and
`logits_fn` maps images to logits [B, K]. Each attack takes a PRNG key first and returns adversarial
images. Its `norm` is "linf" or "l2".

Examples:
    >>> import jax
    >>> from wscat_jax import attacks
    >>> key = jax.random.key(0)
    >>> images = jax.random.uniform(key, (8, 4, 4, 3))
    >>> logits_fn = lambda x: x.mean(axis=(1, 2))
    >>> labels = logits_fn(images).argmax(axis=-1)
    >>> attacks.pgd(key, logits_fn, images, labels, epsilon=8 / 255).shape
    (8, 4, 4, 3)
"""

from wscat_jax.attacks.ensemble import apgd_ce, apgd_targeted, autoattack, fab_targeted, square
from wscat_jax.attacks.gradient import cw, fgsm, maximize_l2, maximize_linf, pgd

__all__ = [
    "apgd_ce",
    "apgd_targeted",
    "autoattack",
    "cw",
    "fab_targeted",
    "fgsm",
    "maximize_l2",
    "maximize_linf",
    "pgd",
    "square",
]
