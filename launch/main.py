"""Semi-supervised adversarial training (WSCAT), measured with AutoAttack.

With no arguments, trains and evaluates the embedded example in runs/digits.
Any key of a config can be set with a flag, such as --config.train.epochs=10.
"""

import argparse
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

if not __package__:  # Run as a script, from a checkout that need not be installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "launch"

import jax

from wscat_jax.inference import export
from wscat_jax.runtime import gpus, hosts
from wscat_jax.sweeps import grids, tables
from wscat_jax.utils import files, io_errors, plugins, progress
from wscat_jax.utils.errors import (
    BelowThreshold,
    Interrupted,
    PartlyDone,
    UserError,
    is_out_of_memory,
)

from . import commands, flags

EXAMPLE = ("train", "--config=digits:wscat", "--workdir=runs/digits")
UNFORESEEN = 70  # EX_SOFTWARE. Python's own status, 1, would read as a failed --fail-under.
CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"

log = logging.getLogger("wscat_jax")


def parser() -> argparse.ArgumentParser:
    root = flags.Parser(prog="wscat", description=__doc__)
    subparsers = root.add_subparsers(dest="command", required=True)

    def add(action: Callable[[argparse.Namespace], str], summary: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(action.__name__, help=summary, description=summary)
        command.set_defaults(action=action)
        return command

    train = add(commands.train, "train or resume, then evaluate")
    evaluate = add(commands.evaluate, "attack a trained model and write its report")
    predict = add(commands.predict, "print path,label,confidence for image files")
    exporter = add(commands.export, "write the model for use without JAX")
    sweep = add(commands.sweep, "run a grid of config keys over seeds")
    reproduce = add(commands.reproduce, "run a named sweep: the rows of a table")
    table = add(commands.tables, "print mean ± std over finished runs")
    compare = add(
        commands.compare, "say whether two runs, or groups of seeds, differ by more than noise"
    )
    for command in (train, evaluate, predict, exporter, sweep, reproduce):
        command.add_argument(
            "--workdir", type=flags.run_path, required=True, metavar="DIR", help="work directory"
        )
    for command in (train, evaluate):
        command.add_argument("--config", help="NAME or FILE.py, then :METHOD or :PRESET")
        cluster = command.add_argument_group("several hosts", "Run the same command on each.")
        cluster.add_argument("--distributed", action="store_true", help="detect the cluster")
        cluster.add_argument("--coordinator", metavar="HOST:PORT", help="address of process 0")
        cluster.add_argument("--num-processes", type=int, metavar="N", help="number of hosts")
        cluster.add_argument("--process-id", type=int, metavar="I", help="number of this host")
    for command in (train, sweep, reproduce):
        command.add_argument(
            "--dry-run",
            action="store_true",
            help="print the resolved config and the runs, and stop",
        )
    for command in (predict, exporter):
        command.add_argument(
            "--config.model",
            dest="model",
            help="package.module:factory, if the network is your own",
        )
    for command in (sweep, reproduce, table, compare):
        command.add_argument("--format", choices=tables.FORMATS, default="markdown")
    for command in (sweep, reproduce):
        command.add_argument(
            "--seeds", type=flags.integers, default="1,2,3", help="seeds (default: 1,2,3)"
        )
    source = evaluate.add_mutually_exclusive_group()
    source.add_argument(
        "--model",
        metavar="SOURCE",
        help="a classifier to audit: a Hugging Face name or folder, or package.module:factory",
    )
    source.add_argument(
        "--checkpoint", type=flags.path, help="the weights of a WideResNet or a ResNet, to audit"
    )
    evaluate.add_argument(
        "--epsilon",
        type=flags.radii,
        default=[],
        metavar="E[,E...]",
        help="attack at this radius, and keep the run's own results; several give a curve",
    )
    evaluate.add_argument(
        "--fail-under",
        type=flags.percentage,
        metavar="PERCENT",
        help="exit with status 1 if fewer of all the test images withstand AutoAttack",
    )
    evaluate.add_argument(
        "--save-adversarial", type=flags.path, metavar="FILE.npz", help="write the attacked images"
    )
    predict.add_argument("images", type=flags.path, nargs="+", metavar="IMAGE_OR_FOLDER")
    exporter.add_argument("--format", choices=export.FORMATS, required=True)
    exporter.add_argument(
        "--out",
        type=flags.path,
        required=True,
        metavar="PATH",
        help="a file or, for pytorch, a folder",
    )
    sweep.add_argument("--config", required=True, help="NAME or FILE.py, then :METHOD or :PRESET")
    sweep.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a config key and its values, such as train.beta=0,0.05; give it once for each key",
    )
    reproduce.add_argument("table", choices=grids.TABLES)
    reproduce.add_argument("--dataset", help="run only the rows of this data set")
    table.add_argument("directories", type=flags.run_path, nargs="+", metavar="DIR")
    compare.add_argument("a", type=flags.run_path, metavar="A", help="a run, or a folder of seeds")
    compare.add_argument("b", type=flags.run_path, metavar="B", help="the other run or folder")
    compare.add_argument("--epsilon", type=flags.radius, help="compare the results at this radius")
    compare.add_argument(
        "--out",
        type=flags.path,
        default="comparison.html",
        help="page to write (default: comparison.html)",
    )
    for command in (train, evaluate, sweep, reproduce):
        flags.add_keys(command)
    return root


@plugins.scope()
def run(arguments: Sequence[str]) -> str:
    """Runs one command, and returns what it prints."""
    args, rest = parser().parse_known_args(arguments)
    args.overrides = flags.overrides(args, rest)
    cluster = [vars(args).get(name) for name in ("coordinator", "num_processes", "process_id")]
    if not vars(args).get("distributed") and cluster == [None, None, None]:
        return _act(args)
    # Only process 0 writes the cache. A host that compiles alone waits for ever for the others'
    # share of the GPU's autotuning. So only a cache that the user names is used.
    jax.config.update("jax_compilation_cache_dir", os.environ.get(CACHE_VARIABLE))
    hosts.join(*cluster)
    log.setLevel(logging.INFO if hosts.is_leader() else logging.ERROR)
    printed = _act(args)
    hosts.leave()
    return printed


def _act(args: argparse.Namespace) -> str:
    """Runs the command's action. No code of the user's may choose the exit status."""
    try:
        return args.action(args)
    except SystemExit as error:  # Status 0 would read as a gate that passed.
        raise UserError(f"Your own code called sys.exit({error.code!r}) during the run.") from error


def set_up() -> None:
    """Logs to standard error, and keeps compiled programs between runs."""
    progress.show_messages()
    gpus.allocate_on_demand()
    io_errors.silence_background_errors()
    if CACHE_VARIABLE not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder()))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # XLA would keep a GPU's autotuning in that folder too. It cannot reach a bucket, and a write
    # that fails there ends the compilation.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # A program that the cache cannot give or take is simply compiled.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _run_and_print(arguments: Sequence[str]) -> None:
    try:
        print(run(arguments), flush=True)
    except PartlyDone as error:
        print(error.output, flush=True)
        raise


def main(arguments: Sequence[str] | None = None) -> int:
    set_up()
    try:
        _run_and_print((sys.argv[1:] if arguments is None else arguments) or EXAMPLE)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again.
        return 128 + signal.SIGPIPE
    except BelowThreshold as error:
        log.error("%s", error)
        return 1
    except (UserError, OSError) as error:
        log.error("Error: %s", error)
        return 2
    except Interrupted as stop:
        log.error("%s", stop)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        log.error("Interrupted. Run again to resume.")
        return 128 + signal.SIGINT
    except Exception as error:
        if not is_out_of_memory(error):
            log.exception("Error: Something unforeseen went wrong.")
            return UNFORESEEN
        log.error(
            "Error: Memory ran out. Lower eval.batch_size or data.device_gib or, in a new "
            "--workdir, train.batch_size or data.image_size. %s",
            gpus.MEMORY_ADVICE,
        )
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
