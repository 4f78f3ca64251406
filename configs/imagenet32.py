"""The first 100 classes of ImageNet at 32×32, with 10,000 labels, at the paper's settings.

    python launch/main.py train --config=configs/imagenet32.py:wscat --workdir=runs/imagenet32

The paper reports 34.64% natural and 7.27% AutoAttack accuracy for this run.
`:fast` is a far shorter recipe, which has not been measured at this size.
"""

from wscat_jax.config import Config, choose, defaults
from wscat_jax.presets import fast_at_full_size


def get_config(choices: str = "") -> Config:
    """Returns the config for ImageNet32, changed by what follows the colon in --config."""
    config = defaults()
    config.cpu_devices = 0
    config.data.name = "imagenet32"
    config.data.num_labeled = 10000
    config.data.mean = (0.485, 0.456, 0.406)
    config.data.std = (0.229, 0.224, 0.225)
    config.teacher.consistency_cost = 1000.0
    config.train.unlabeled_share = 0.92
    config.train.robust_weight = 1.0
    config.train.beta = 0.3
    return choose(config, choices, fast=fast_at_full_size)
