"""Your own images. The classes and the normalisation come from the data.

python launch/main.py train --config=custom --config.data.path=images.npz --workdir=runs/mine
"""

from ml_collections import ConfigDict

from wscat_jax.config import choose, defaults


def get_config(choices: str = "") -> ConfigDict:
    config = defaults()
    config.model = "wrn-16-4"
    config.train.unlabeled_share = 0.75
    return choose(config, choices)
