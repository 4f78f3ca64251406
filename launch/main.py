"""The entry point of `wscat`: runs one command, prints its text, and chooses the exit status.

`arguments.py` declares the commands and their flags, and `commands.py` carries the commands out.
With no arguments, the embedded example is trained and evaluated in runs/digits.
"""

import argparse
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, from a checkout that need not be installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "launch"

import jax

from wscat_jax.runtime import gpus, hosts
from wscat_jax.utils import files, io_errors, plugins, progress
from wscat_jax.utils.errors import (
    BelowThreshold,
    Interrupted,
    PartlyDone,
    UserError,
    is_out_of_memory,
)

from . import commands, flags
from .arguments import make_parser

COMMANDS = {
    "train": commands.train,
    "evaluate": commands.evaluate,
    "predict": commands.predict,
    "export": commands.export,
    "sweep": commands.sweep,
    "reproduce": commands.reproduce,
    "tables": commands.tables,
    "compare": commands.compare,
}
EXAMPLE = ("train", "--config=digits:wscat", "--workdir=runs/digits")
CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"

# The exit statuses.
SUCCESS = 0
GATE_FAILED = 1  # The model is less robust than --fail-under asks for.
USER_ERROR = 2
UNFORESEEN = 70  # EX_SOFTWARE. Python's status for an exception, 1, would read as a failed gate.
SIGNAL_BASE = 128  # As in a shell, the signal's number is added to this.

log = logging.getLogger("wscat_jax")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, prints its text or its error, and returns the exit status.

    Args:
        arguments: the command and its flags. None means those of this process.
    """
    set_up()
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        _run_and_print(arguments or EXAMPLE)
    except BrokenPipeError:  # The reader of the output, such as `head`, has stopped reading.
        # Python flushes standard output again as it exits, which must not fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SIGNAL_BASE + signal.SIGPIPE
    except BelowThreshold as error:
        log.error("%s", error)
        return GATE_FAILED
    except (UserError, OSError) as error:
        log.error("Error: %s", error)
        return USER_ERROR
    except Interrupted as stop:
        log.error("%s", stop)
        return SIGNAL_BASE + stop.signal_number
    except KeyboardInterrupt:
        log.error("Interrupted. Run again to resume.")
        return SIGNAL_BASE + signal.SIGINT
    except Exception as error:
        if not is_out_of_memory(error):
            log.exception("Error: Something unforeseen went wrong.")
            return UNFORESEEN
        log.error(
            "Error: Memory ran out. Lower eval.batch_size or data.device_gib or, in a new "
            "--workdir, train.batch_size or data.image_size. %s",
            gpus.MEMORY_ADVICE,
        )
        return USER_ERROR
    return SUCCESS


def set_up() -> None:
    """Sets up logging to standard error, the GPU's memory, and the cache of compiled programs."""
    progress.show_messages()
    gpus.allocate_on_demand()
    io_errors.silence_background_errors()
    if CACHE_VARIABLE not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder()))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # XLA would keep a GPU's autotuning in that folder too. But XLA cannot reach a bucket, and a
    # write that fails there ends the compilation.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # If the cache cannot be read or written, the program is simply compiled.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


@plugins.scope()
def run(arguments: Sequence[str]) -> str:
    """Parses and runs one command, and returns the text to print. Errors are left to the caller.

    If a flag asks for several hosts, this process joins the others for the length of the command.
    """
    args, unknown = make_parser().parse_known_args(arguments)
    args.overrides = flags.overrides(args, unknown)
    if not _asks_for_several_hosts(args):
        return _run_command(args)
    # Only process 0 writes the cache. A host that compiles alone waits for ever for the others'
    # share of the GPU's autotuning. So only a cache that the user names is used.
    jax.config.update("jax_compilation_cache_dir", os.environ.get(CACHE_VARIABLE))
    hosts.join(args.coordinator, args.num_processes, args.process_id)
    log.setLevel(logging.INFO if hosts.is_leader() else logging.ERROR)
    text = _run_command(args)
    hosts.leave()
    return text


def _asks_for_several_hosts(args: argparse.Namespace) -> bool:
    """Returns whether --distributed or any flag that describes a cluster is given."""
    if "distributed" not in args:  # Only `train` and `evaluate` have these flags.
        return False
    cluster = (args.coordinator, args.num_processes, args.process_id)
    return args.distributed or any(value is not None for value in cluster)


def _run_command(args: argparse.Namespace) -> str:
    """Runs the parsed command, and returns its text. A `sys.exit` in user code becomes an error."""
    try:
        return COMMANDS[args.command](args)
    except SystemExit as error:  # Status 0 would read as a gate that passed.
        raise UserError(f"Your own code called sys.exit({error.code!r}) during the run.") from error


def _run_and_print(arguments: Sequence[str]) -> None:
    """Runs a command, and prints its text. One that is only partly done prints before it fails."""
    try:
        print(run(arguments), flush=True)
    except PartlyDone as error:
        print(error.output, flush=True)
        raise


if __name__ == "__main__":
    sys.exit(main())
