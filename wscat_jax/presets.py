"""Named changes to a config, which follow the colon in --config."""

from collections.abc import Callable

from ml_collections import ConfigDict

from wscat_jax.settings import KEYS
from wscat_jax.teachers.frozen import DEFAULT_ENCODER

Preset = Callable[[ConfigDict], None]

AUTO = None  # The value of a key that is to be chosen from the data and the device.
TAILORED = tuple(name for name, key in KEYS.items() if key.automatic)  # These may be AUTO.
_OPT_IN = ("teacher.model", "data.image_size", "num_blocks")  # Only some presets leave these open.
FOR_PHOTOGRAPHS = ("pretrained", "finetune")
SIZES = tuple(name for name in TAILORED if name not in _OPT_IN)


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
    config.train.attack_step_share = 2 / 3
    config.train.epsilon_ramp = 0.3
    config.train.robust_weight = 8.0
    config.train.soft_labels = True
    config.train.label_temperature = 1.2
    config.train.slow_average = 0.999
    config.train.later_margin = 1.5
    config.train.validate_every = 4


def cpu(config: ConfigDict) -> None:
    """For CIFAR-10 on a CPU. `docs/method.md` says how it was chosen."""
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
    config.eval.attacks = "pgd,cw,apgd_short,autoattack"
    config.eval.num_slow_images = 512
    config.eval.num_report_images = 128
    config.eval.theory = False


def pretrained(config: ConfigDict) -> None:
    """For photographs: a frozen, pretrained teacher, and a student that learns in few steps."""
    config.teacher.method = "frozen"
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
    config.train.validate_every = 5


def finetune(config: ConfigDict) -> None:
    """For photographs: `pretrained`, with a pretrained ViT as the student too."""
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
    config.train.later_margin = 1.5
    config.eval.attacks = "pgd,cw,apgd_short,autoattack"
    config.eval.theory = False


def own_data(config: ConfigDict) -> None:
    """Leaves all that depends on the data's size to be chosen once the data is read."""
    config.update_from_flattened_dict(dict.fromkeys(SIZES, AUTO))
    config.cpu_devices = 0
