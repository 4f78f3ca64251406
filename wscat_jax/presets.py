"""Named changes to a config, which follow the colon in --config."""

from collections.abc import Callable

from ml_collections import ConfigDict

from wscat_jax.settings import KEYS
from wscat_jax.teachers.frozen import DEFAULT_ENCODER

Preset = Callable[[ConfigDict], None]

AUTO = None  # The value of a key that is to be chosen from the data and the device.
FOR_PHOTOGRAPHS = ("pretrained", "finetune")
# These keys may be AUTO too, but only the presets that need it make them so.
_AUTO_IN_SOME_PRESETS = (
    "teacher.model",
    "data.image_size",
    "data.num_views",
    "num_blocks",
    "train.validate_every",
    "train.later_margin",
)


def supervised(config: ConfigDict) -> None:
    """Lets every training image keep its label, as in the paper's Table 1."""
    config.data.num_labeled = 0
    if config.method == "wscat":
        config.method = "wscat_sup"


def fast(config: ConfigDict) -> None:
    """Gives WSCAT a stronger teacher and a cheaper attack. `docs/method.md` says why."""
    config.teacher.method = "fixmatch"
    config.teacher.model = AUTO
    config.train.attack_steps = 3
    config.train.attack_step_share = 0.5
    config.train.attack_statistics = "clean"
    config.train.epsilon_ramp = 0.2


def fast_at_full_size(config: ConfigDict) -> None:
    """Applies `fast`, and sets a network and a schedule for CIFAR on one large GPU."""
    fast(config)
    config.model = "wrn-28-10-silu"
    config.teacher.epochs = 150
    config.train.epochs = 44
    config.train.batch_size = 256
    config.train.unlabeled_share = min(config.train.unlabeled_share, 0.875)
    config.train.learning_rate = 0.2
    config.train.attack_step_share = 2 / 3
    config.train.epsilon_ramp = 0.3
    config.train.robust_weight = 8.0
    config.train.soft_labels = True
    config.train.label_temperature = 1.2
    config.train.slow_average = 0.999
    config.train.later_margin = 1.5
    config.train.validate_every = 4


def cpu(config: ConfigDict) -> None:
    """Sets a recipe for CIFAR-10 on a CPU. `docs/method.md` says how it was chosen."""
    config.model = "patch2-10-2-silu"
    config.data.crop_padding = 2
    config.teacher.method = "cutmix"
    config.teacher.model = "convnet-silu"
    config.teacher.epochs = 8
    config.teacher.learning_rate = 0.02
    config.train.epochs = 24
    config.train.unlabeled_share = 0.875
    config.train.optimizer = "muon"
    config.train.learning_rate = 0.01
    config.train.weight_decay = 0.1
    config.train.soft_labels = True
    config.train.label_temperature = 0.7
    config.train.label_smoothing = 0.0
    config.train.beta = 0.01
    config.train.attack_loss = "cross_entropy"
    config.train.attack_steps = 1
    config.train.attack_step_share = 1.25
    config.train.attack_statistics = "clean"
    config.train.epsilon_ramp = 0.3
    config.train.validate_every = 4
    config.train.later_margin = 1.5
    config.eval.attacks = "pgd,cw,apgd_adaptive,autoattack"
    config.eval.num_slow_images = 512
    config.eval.num_report_images = 128
    config.eval.theory = False


def cpu_for_100_classes(config: ConfigDict) -> None:
    """Applies `cpu`, and suits it to CIFAR-100, which has more labels and needs more features."""
    cpu(config)
    config.model = "patch2-16-3-silu"
    config.data.validation_share = 0.05
    config.teacher.epochs = 10
    config.train.epochs = 12
    config.train.unlabeled_share = 0.8
    config.train.robust_weight = 5.0
    config.train.label_temperature = 0.8
    config.train.epsilon_ramp = 0.2
    config.train.later_margin = 3.0


def pretrained(config: ConfigDict) -> None:
    """Sets a recipe for photographs, with a frozen, pretrained teacher and a small student."""
    config.teacher.method = "frozen"
    config.data.num_views = AUTO
    config.data.zoom = 0.2
    config.data.jitter = 0.3
    config.train.optimizer = "muon"
    config.train.learning_rate = config.teacher.learning_rate = 0.008
    config.train.weight_decay = 0.2
    config.train.soft_labels = True
    config.train.label_smoothing = 0.0
    config.train.robust_weight = 3.0
    config.train.attack_steps = 2
    config.train.attack_step_share = 1.0
    config.train.attack_statistics = "clean"
    config.train.epsilon_ramp = 0.3
    config.train.pseudo_validation = 0.07
    config.train.validate_every = config.train.later_margin = AUTO


def finetune(config: ConfigDict) -> None:
    """Applies `pretrained`, and makes the student a pretrained ViT too."""
    pretrained(config)
    config.method = "uat"
    config.model = DEFAULT_ENCODER
    config.num_blocks = config.data.image_size = AUTO
    config.train.optimizer = "adamw"
    config.train.learning_rate = config.teacher.learning_rate = 1.5e-4
    config.train.weight_decay = 0.05
    config.train.feature_distillation = 1.0
    config.train.attack_steps = 1
    config.train.attack_step_share = 1.25
    config.eval.attacks = "pgd,cw,apgd_adaptive,autoattack"
    config.eval.theory = False


def own_data(config: ConfigDict) -> None:
    """Suits a config to the user's own images, whose size is not known until they are read.

    The network, the schedule and the evaluation's sizes are left to be chosen from the data. NRF
    and the paper's bounds are left out, since they serve only to compare with the paper.
    """
    for name, key in KEYS.items():
        if key.automatic and name not in _AUTO_IN_SOME_PRESETS:
            config.update_from_flattened_dict({name: AUTO})
    config.cpu_devices = 0
    config.eval.attacks = "fgsm,pgd,cw,apgd_adaptive,autoattack"
    config.eval.theory = False
