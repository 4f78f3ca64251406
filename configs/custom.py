"""Your own images: a folder, an .npz file, or a data set of tensorflow-datasets.

    wscat train --config=custom:finetune --config.data.path=my_images --workdir=run

`:finetune` is for photographs. Its teacher and its student are pretrained, and it trains by PGD on
pseudo-labels. `:pretrained` has the same teacher, and trains a small student from scratch by WSCAT.
Without either, no outside data is used.
The classes, the normalisation, the network and the schedule are chosen from the data.
"""

from wscat_jax.config import Config, choose, defaults
from wscat_jax.presets import own_data


def get_config(choices: str = "") -> Config:
    """Returns the config for your own images, changed by what follows the colon in --config."""
    config = defaults()
    own_data(config)
    return choose(config, choices)
