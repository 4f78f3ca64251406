"""Your own images: a folder, an .npz file, or a data set of tensorflow-datasets.

    wscat train --config=custom:pretrained --config.data.path=my_images --workdir=run

`:pretrained` is for photographs, and has a pretrained teacher. `:finetune` has a pretrained student
too, and gives it PGD training on pseudo-labels. Without either, no outside data is used.
The classes, the normalisation, the network and the schedule are chosen from the data.
"""

from ml_collections import ConfigDict

from wscat_jax.config import choose, defaults
from wscat_jax.presets import own_data


def get_config(choices: str = "") -> ConfigDict:
    config = defaults()
    own_data(config)
    return choose(config, choices)
