"""The embedded example: UCI's handwritten digits, 8×8, with most labels hidden.

    python launch/main.py train --config=configs/digits.py:wscat --workdir=runs/digits

`docs/results.md` has the figures to expect.
"""

from wscat_jax.config import Config, choose, defaults


def get_config(choices: str = "") -> Config:
    """Returns the config for the digits, changed by what follows the colon in --config."""
    config = defaults()
    config.model = "wrn-10-1"
    config.epsilon = 0.2

    config.data.name = "digits"
    config.data.num_labeled = 200
    config.data.validation_share = 0.5
    config.data.crop_padding = 0
    config.data.flip = False

    config.teacher.epochs = 20
    config.train.epochs = 15
    config.train.batch_size = 64
    config.train.unlabeled_share = 0.75
    config.train.attack_steps = 5
    config.train.attack_step_share = 0.4

    config.eval.num_slow_images = 48
    config.eval.num_report_images = 128
    config.eval.batch_size = 64
    return choose(config, choices)
