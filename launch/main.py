"""Semi-supervised adversarial training (WSCAT), proved with AutoAttack.

With no arguments, trains and evaluates the embedded example in runs/digits.
Any key of a config can be set with a flag, such as --config.train.epochs=10.
"""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, from a checkout that need not be installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "launch"

import jax

from wscat_jax import config as configuration
from wscat_jax import experiment, sweeps
from wscat_jax.errors import Interrupted, UserError
from wscat_jax.report import summary, tables

from . import flags

EXAMPLE = ("train", "--config=digits:wscat", "--workdir=runs/digits")

log = logging.getLogger("wscat_jax")


def parser() -> argparse.ArgumentParser:
    root = flags.Parser(prog="wscat", description=__doc__)
    commands = root.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train or resume, then evaluate")
    evaluate = commands.add_parser("evaluate", help="attack a trained model and write its report")
    evaluate.add_argument("--checkpoint", type=Path, help="a PyTorch WideResNet to audit")
    for command in (train, evaluate):
        command.add_argument("--config", help="NAME or FILE.py, then :METHOD; by default the run's")
    reproduce = commands.add_parser("reproduce", help="run the rows of a table over seeds")
    reproduce.add_argument("table", choices=sweeps.TABLES)
    reproduce.add_argument("--seeds", type=flags.integers, default="1,2,3")
    reproduce.add_argument("--dataset", help="run only the rows of this data set")
    for command in (train, evaluate, reproduce):
        command.add_argument("--workdir", type=Path, required=True)
        command.epilog = "Any key of the config is a flag too, such as --config.train.epochs=10."
    table = commands.add_parser("tables", help="print mean ± deviation over finished runs")
    table.add_argument("directories", type=Path, nargs="+", metavar="DIR")
    for command in (reproduce, table):
        command.add_argument("--format", choices=tables.FORMATS, default="markdown")
    return root


def run(arguments: Sequence[str]) -> str:
    """Runs one command, and returns what it prints."""
    args, overrides = parser().parse_known_args(arguments)
    if args.command == "tables":
        return sweeps.tabulate(parser().parse_args(arguments).directories, args.format)
    if args.command == "reproduce":
        configs = []
        for seed in args.seeds:
            for row in sweeps.rows(args.table, args.dataset):
                config = flags.load_config(f"{row.dataset}:{row.method}")
                if row.supervised:
                    configuration.supervised(config)
                config.model, config.seed = row.model, seed
                configs.append(flags.override(config, overrides))
        return sweeps.tabulate(sweeps.run_all(configs, args.workdir), args.format)
    config = (
        flags.load_config(args.config) if args.config else experiment.stored_config(args.workdir)
    )
    config = flags.override(config, overrides)
    if args.command == "train":
        results = experiment.train(config, args.workdir)
    elif args.checkpoint:
        results = experiment.audit(config, args.workdir, args.checkpoint)
    else:
        results = experiment.evaluate(config, args.workdir)
    return f"\n{summary.as_text(results)}\n\nresults.json and report.html are in {args.workdir}"


def set_up() -> None:
    """Logs to standard error, and keeps compiled programs between runs."""
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "wscat-jax")
        jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def main(arguments: Sequence[str] | None = None) -> int:
    set_up()
    try:
        print(run((sys.argv[1:] if arguments is None else arguments) or EXAMPLE))
    except UserError as error:
        log.error("Error: %s", error)
        return 2
    except Interrupted as stop:
        log.error("%s", stop)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        log.error("Interrupted. Run again to resume.")
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
