"""Declares the commands of `wscat`, their flags, and the text of --help."""

from argparse import ArgumentParser, _ActionsContainer

from wscat_jax.inference import export
from wscat_jax.sweeps import named_sweeps, tables
from wscat_jax.utils.version import VERSION

from . import flags

DESCRIPTION = (
    "Semi-supervised adversarial training (WSCAT), measured with AutoAttack. With no arguments, "
    "trains and evaluates the embedded example in runs/digits. Any key of a config can be set with "
    "a flag, such as --config.train.epochs=10."
)
CONFIG_HELP = "NAME or FILE.py, then :METHOD or :PRESET"


def make_parser() -> ArgumentParser:
    """Returns the parser of the whole command line. It stores the command's name as `command`."""
    root = flags.Parser(prog="wscat", description=DESCRIPTION)
    root.add_argument("--version", action="version", version=f"wscat-jax {VERSION}")
    subparsers = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary)

    _add_train_flags(command("train", "train or resume, then evaluate"))
    _add_evaluate_flags(command("evaluate", "attack a trained model, or a sweep's, and report"))
    _add_predict_flags(command("predict", "print path,label,confidence for images or .npy files"))
    _add_export_flags(command("export", "write the model for use without JAX"))
    _add_sweep_flags(command("sweep", "run a grid of config keys over seeds"))
    _add_reproduce_flags(command("reproduce", "run a named sweep: the rows of a table"))
    _add_tables_flags(command("tables", "print mean ± std over finished runs"))
    _add_compare_flags(
        command("compare", "say whether two runs, or groups of seeds, differ by more than noise")
    )
    return root


def _add_train_flags(command: ArgumentParser) -> None:
    """Adds the flags of `wscat train`."""
    _add_workdir(command)
    command.add_argument("--config", help=CONFIG_HELP)
    _add_cluster_flags(command)
    _add_dry_run(command)
    flags.add_keys(command)


def _add_evaluate_flags(command: ArgumentParser) -> None:
    """Adds the flags of `wscat evaluate`."""
    _add_workdir(command)
    command.add_argument("--config", help=CONFIG_HELP)
    _add_cluster_flags(command)
    model_choice = command.add_mutually_exclusive_group()
    model_choice.add_argument(
        "--model",
        metavar="SOURCE",
        help="an external model to audit: a Hugging Face name or folder, or package.module:factory",
    )
    model_choice.add_argument(
        "--checkpoint", type=flags.path, help="the weights of a WideResNet or a ResNet, to audit"
    )
    _add_last_epoch(model_choice)
    command.add_argument(
        "--epsilon",
        type=flags.radii,
        default=[],
        metavar="E[,E...]",
        help="attack at this radius, and keep the run's own results; several give a curve",
    )
    command.add_argument(
        "--fail-under",
        type=flags.percentage,
        metavar="PERCENT",
        help="exit with status 1 if less than this share of all the test images withstands "
        "AutoAttack",
    )
    command.add_argument(
        "--save-adversarial", type=flags.path, metavar="FILE.npz", help="write the attacked images"
    )
    command.add_argument(
        "--transfer",
        type=flags.path,
        metavar="FILE.npz",
        help="also score images that were attacked elsewhere, as --save-adversarial writes them",
    )
    flags.add_keys(command)


def _add_predict_flags(command: ArgumentParser) -> None:
    """Adds the flags of `wscat predict`."""
    _add_workdir(command)
    _add_last_epoch(command)
    _add_own_network(command)
    command.add_argument("images", type=flags.path, nargs="+", metavar="IMAGE_OR_FOLDER")


def _add_export_flags(command: ArgumentParser) -> None:
    """Adds the flags of `wscat export`."""
    _add_workdir(command)
    _add_last_epoch(command)
    _add_own_network(command)
    command.add_argument("--format", choices=export.FORMATS, required=True)
    command.add_argument(
        "--out",
        type=flags.path,
        required=True,
        metavar="PATH",
        help="a file or, for pytorch, a folder",
    )


def _add_sweep_flags(command: ArgumentParser) -> None:
    """Adds the flags of `wscat sweep`."""
    _add_flags_of_many_runs(command)
    command.add_argument("--config", required=True, help=CONFIG_HELP)
    command.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a config key and its values, such as train.beta=0,0.05; give it once for each key",
    )
    flags.add_keys(command)


def _add_reproduce_flags(command: ArgumentParser) -> None:
    """Adds the flags of `wscat reproduce`."""
    _add_flags_of_many_runs(command)
    command.add_argument("table", choices=named_sweeps.TABLES)
    command.add_argument("--dataset", help="run only the rows of this data set")
    flags.add_keys(command)


def _add_tables_flags(command: ArgumentParser) -> None:
    """Adds the flags of `wscat tables`."""
    _add_table_format(command)
    _add_last_epoch(command)
    command.add_argument(
        "--per-run", action="store_true", help="give each run a row, in place of means over seeds"
    )
    command.add_argument("directories", type=flags.run_path, nargs="+", metavar="DIR")


def _add_compare_flags(command: ArgumentParser) -> None:
    """Adds the flags of `wscat compare`."""
    _add_table_format(command)
    _add_last_epoch(command)
    command.add_argument("a", type=flags.run_path, metavar="A", help="a run, or a folder of seeds")
    command.add_argument("b", type=flags.run_path, metavar="B", help="the other run or folder")
    command.add_argument("--epsilon", type=flags.radius, help="compare the results at this radius")
    command.add_argument(
        "--out",
        type=flags.path,
        default="comparison.html",
        help="page to write (default: comparison.html)",
    )


def _add_flags_of_many_runs(command: ArgumentParser) -> None:
    """Adds the flags that `sweep` and `reproduce` share."""
    _add_workdir(command)
    _add_dry_run(command)
    _add_table_format(command)
    command.add_argument(
        "--seeds", type=flags.integers, default="1,2,3", help="seeds (default: 1,2,3)"
    )
    command.add_argument(
        "--task",
        type=int,
        metavar="N",
        help="train only the Nth run of those that --dry-run lists, as one task of a job array",
    )


def _add_cluster_flags(command: ArgumentParser) -> None:
    """Adds the flags with which several hosts find each other."""
    cluster = command.add_argument_group("several hosts", "Run the same command on each.")
    cluster.add_argument("--distributed", action="store_true", help="detect the cluster")
    cluster.add_argument("--coordinator", metavar="HOST:PORT", help="address of process 0")
    cluster.add_argument("--num-processes", type=int, metavar="N", help="number of hosts")
    cluster.add_argument("--process-id", type=int, metavar="I", help="number of this host")


def _add_own_network(command: ArgumentParser) -> None:
    """Adds --config.model to a command that takes no other config key."""
    command.add_argument(
        "--config.model", dest="model", help="package.module:factory, if the network is your own"
    )


def _add_workdir(command: ArgumentParser) -> None:
    """Adds --workdir, which is required."""
    command.add_argument(
        "--workdir", type=flags.run_path, required=True, metavar="DIR", help="work directory"
    )


def _add_last_epoch(command: _ActionsContainer) -> None:
    """Adds --last-epoch to a command, or to a group of its flags."""
    command.add_argument(
        "--last-epoch", action="store_true", help="take a run's last epoch in place of its best"
    )


def _add_dry_run(command: ArgumentParser) -> None:
    """Adds --dry-run."""
    command.add_argument(
        "--dry-run", action="store_true", help="print the resolved config and the runs, and stop"
    )


def _add_table_format(command: ArgumentParser) -> None:
    """Adds --format, for the table that the command prints."""
    command.add_argument("--format", choices=tables.FORMATS, default="markdown")
