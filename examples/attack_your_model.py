"""AutoAttack on a model of your own: here, the one that `nnx_training.py` trains."""

import jax
from nnx_training import EPSILON, digits, train

from wscat_jax import attacks

NUM_IMAGES = 64

model = train()
model.eval()
test_images, test_labels = digits("test")
images = test_images[:NUM_IMAGES]
labels = test_labels[:NUM_IMAGES]


def logits_fn(images: jax.Array) -> jax.Array:
    """Returns the model's logits, which are all that an attack needs of it."""
    logits, _ = model(images)
    return logits


adversarial = attacks.autoattack(jax.random.key(0), logits_fn, images, labels, epsilon=EPSILON)
natural = (logits_fn(images).argmax(axis=-1) == labels).mean()
robust = (logits_fn(adversarial).argmax(axis=-1) == labels).mean()
print(f"Of {len(labels)} images: natural {natural:.1%}, AutoAttack {robust:.1%}")
