"""AutoAttack on a model of your own: here, the one that `nnx_training.py` trains."""

import jax
from nnx_training import EPSILON, digits, train

from wscat_jax import attacks

model = train()
model.eval()
images, labels = (array[:64] for array in digits("test"))


def logits_fn(images: jax.Array) -> jax.Array:
    return model(images)[0]


adversarial = attacks.autoattack(jax.random.key(0), logits_fn, images, labels, epsilon=EPSILON)
natural, robust = ((logits_fn(x).argmax(axis=-1) == labels).mean() for x in (images, adversarial))
print(f"Of {len(labels)} images: natural {natural:.1%}, AutoAttack {robust:.1%}")
