"""Named changes to a config, which follow the colon in --config."""

from collections.abc import Callable

from ml_collections import ConfigDict

from wscat_jax.settings import KEYS

Preset = Callable[[ConfigDict], None]

AUTO = None  # A key that is left open, to be chosen from the data and the device.
TAILORED = tuple(name for name, key in KEYS.items() if key.automatic)  # Those that may be open.
SIZES = tuple(name for name in TAILORED if name != "teacher.model")


def supervised(config: ConfigDict) -> None:
    """The setting of the paper's Table 1: every training image keeps its label."""
    config.data.num_labeled = 0
    if config.method == "wscat":
        config.method = "wscat_sup"


def fast(config: ConfigDict) -> None:
    """Still WSCAT, with a stronger teacher and a cheaper attack. `docs/method.md` says why."""
    config.teacher.method = "fixmatch"
    config.teacher.model = AUTO
    config.train.attack_steps = 3
    config.train.attack_step_share = 0.5
    config.train.attack_statistics = "clean"
    config.train.epsilon_ramp = 0.2


def fast_at_full_size(config: ConfigDict) -> None:
    """`fast`, with a network and a schedule for CIFAR on one large GPU."""
    fast(config)
    config.model = "wrn-28-10-silu"
    config.teacher.epochs = 150
    config.train.epochs = 44
    config.train.batch_size = 256
    config.train.unlabeled_share = min(config.train.unlabeled_share, 0.875)
    config.train.learning_rate = 0.2
    config.train.validate_every = 4


def own_data(config: ConfigDict) -> None:
    """Leaves all that depends on the data's size to be chosen once the data is read."""
    config.update_from_flattened_dict(dict.fromkeys(SIZES, AUTO))
