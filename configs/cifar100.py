"""CIFAR-100 with 10,000 labels, at the paper's settings.

    python launch/main.py train --config=configs/cifar100.py:wscat --workdir=runs/cifar100

The paper reports 55.14% natural and 21.82% AutoAttack accuracy for this run.
`:fast` is a far shorter recipe, which has not been measured at this size.
`:cpu` trains a small network on a CPU. `docs/results.md` has its figures.
"""

from wscat_jax.config import Config, choose, defaults
from wscat_jax.presets import cpu_for_100_classes, fast_at_full_size


def get_config(choices: str = "") -> Config:
    """Returns the config for CIFAR-100, changed by what follows the colon in --config."""
    config = defaults()
    config.cpu_devices = 0
    config.data.name = "cifar100"
    config.data.num_labeled = 10000
    config.data.mean = (0.5071, 0.4865, 0.4409)
    config.data.std = (0.2673, 0.2564, 0.2762)
    config.teacher.consistency_cost = 500.0
    config.train.unlabeled_share = 0.8
    config.train.robust_weight = 1.0
    config.train.beta = 0.05
    return choose(config, choices, fast=fast_at_full_size, cpu=cpu_for_100_classes)
