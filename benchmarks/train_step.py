"""Our training step beside the same algorithm in PyTorch, on one GPU or on the CPU.

The peers are eager float32 at PyTorch's defaults, bfloat16 under autocast where the device has it,
and that with `torch.compile`. All start from the same weights, batch and noise, and should give the
same losses. They are then timed in turns, so that a busy machine slows all alike. On the CPU each
has every core, ours as one device for each. The last line is JSON.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import statistics
import time
from typing import Any

import contenders
from tabulate import tabulate
from worker import Worker

from wscat_jax.models import source
from wscat_jax.models.cpu_matmul import has_bfloat16

MAX_ROUNDS = 9
HEADERS = ("", "ms per step", "peak GiB", "compile s", "share of matrix peak")


def arguments() -> argparse.Namespace:
    """Parses the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a WideResNet or a pretrained ViT; on the CPU, wrn-10-1")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--attack-steps", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=60, help="for the timing")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, help="the last peer")
    parser.add_argument("--patience", type=float, default=130, help="seconds for torch.compile")
    return parser.parse_args()


def agree(name: str, theirs: dict[str, float], ours: dict[str, float], rough: bool) -> bool:
    """Returns whether a peer's losses match ours, and prints a warning if they do not.

    KL gets more room than the rest: it is small, and one flipped sign in the attack spreads.
    `rough` widens every tolerance, for bfloat16.
    """
    for part, value in ours.items():
        tolerance = (0.02 if part == "kl" else 0.002) * (10 if rough else 1)
        if not math.isclose(value, theirs[part], rel_tol=tolerance):
            print(f"Warning: the {name} peer's {part} is {theirs[part]}, but ours is {value}.")
            return False
    return True


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Any]:
    """Times our step and its peers in turns, and returns all the figures."""

    def process() -> Worker:
        return stack.enter_context(contextlib.closing(Worker()))

    ours = process()
    platform, device = ours.run(contenders.set_up, args.batch_size)
    on_cpu = platform == "cpu"
    model = args.model or ("wrn-10-1" if on_cpu else "wrn-28-10")
    sizes = {"model": model, "batch_size": args.batch_size, "attack_steps": args.attack_steps}
    ours.run(contenders.create, contenders.Ours, *sizes.values(), args.seed)
    start = ours.run(contenders.call, "start")
    workers, first = {"wscat_jax": ours}, {"wscat_jax": ours.run(contenders.run, 1)}

    peers = ["eager"]
    if not on_cpu or has_bfloat16():
        peers.append("autocast")
    is_compiled = not on_cpu if args.compiled is None else args.compiled
    if is_compiled:
        peers.append("compiled")
    if platform not in ("cpu", "gpu") or not importlib.util.find_spec("torch"):
        print("The peers are left out: they need PyTorch, and a CPU or a GPU.")
        peers = []
    agreement = {}
    for name in peers:
        peer, compiles = process(), name == "compiled"
        peer.run(contenders.create, contenders.Peer, start, "cpu" if on_cpu else "cuda", name)
        try:
            first[name] = peer.run(contenders.run, 1, timeout=args.patience if compiles else None)
        except Exception as error:  # It needs a compiler, Triton and --patience.
            if not compiles:
                raise
            print(f"The compiled peer is left out: {error!r}")
            peer.close()
            continue
        is_bfloat16 = name != "eager" or not on_cpu or source.parse(model).is_pretrained
        agreement[name] = agree(name, first[name][1], first["wscat_jax"][1], is_bfloat16)
        workers[name] = peer

    warm = {name: worker.run(contenders.run, 1)[0] for name, worker in workers.items()}
    rounds: dict[str, list[float]] = {name: [] for name in workers}
    deadline = time.monotonic() + args.seconds
    for _ in range(MAX_ROUNDS):
        for name, worker in workers.items():
            rounds[name].append(worker.run(contenders.run, math.ceil(1 / warm[name]))[0])
        if time.monotonic() > deadline:
            break
    seconds = {name: statistics.median(times) for name, times in rounds.items()}
    memory = {name: worker.run(contenders.peak_bytes) for name, worker in workers.items()}
    flops, peak = (ours.run(contenders.call, name) for name in ("flops", "matrix_peak"))
    figures = {
        name: {
            "milliseconds": round(1000 * seconds[name], 1),
            "peak_gib": round(memory[name] / 2**30, 2),
            "compile_seconds": round(max(0, first[name][0] - seconds[name]), 1),
            "share_of_peak": round(flops / seconds[name] / peak, 3),
            "loss": round(first[name][1]["loss"], 5),
        }
        for name in workers
    }
    speedups = {
        f"speedup_vs_{name}": round(seconds[name] / seconds["wscat_jax"], 2)
        for name in list(workers)[1:]
    }
    rates = {"step_tflop": round(flops / 1e12, 4), "peak_tflop_per_second": round(peak / 1e12, 4)}
    facts = {"device": device, **sizes, "seed": args.seed, **rates}
    return {**facts, "steps": figures, "losses_agree": agreement, **speedups}


def main() -> None:
    """Prints the figures as a table, and then as JSON."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    with contextlib.ExitStack() as stack:
        results = measure(arguments(), stack)
    rows = [[name, *figures.values()] for name, figures in results["steps"].items()]
    print(tabulate(rows, (*HEADERS, "first loss")))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
