"""CIFAR-10 with 4,000 labels, at the paper's settings.

    python launch/main.py train --config=configs/cifar10.py:wscat --workdir=runs/cifar10

The paper reports 80.93% natural and 52.23% AutoAttack accuracy for this run.
`:fast` is a far shorter recipe, which has not been measured at this size.
`:cpu` trains a small network on a CPU. `docs/results.md` has its figures.
"""

from wscat_jax.config import Config, choose, defaults
from wscat_jax.presets import cpu, fast_at_full_size


def get_config(choices: str = "") -> Config:
    """Returns the config for CIFAR-10, changed by what follows the colon in --config."""
    config = defaults()
    config.cpu_devices = 0
    config.data.name = "cifar10"
    config.data.num_labeled = 4000
    config.data.mean = (0.4914, 0.4822, 0.4465)
    config.data.std = (0.2023, 0.1994, 0.2010)
    config.teacher.consistency_cost = 50.0
    config.train.unlabeled_share = 0.92
    config.train.robust_weight = 5.0
    config.train.beta = 0.05
    return choose(config, choices, fast=fast_at_full_size, cpu=cpu)
