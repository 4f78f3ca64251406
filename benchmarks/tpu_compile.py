"""Compiles the training step and the attacks' programs for four TPU v5e chips, without any TPU.

pip install "libtpu==0.0.42.*"    # For JAX 0.10.2.
python benchmarks/tpu_compile.py --model=wrn-10-1 --num-images=50000

The step is that of `--config`, on images of CIFAR-10's shape. All figures are the compiler's, for
one chip. The last line is JSON, whose `temp_bytes` is the step's scratch memory.
"""

import argparse
import collections
import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

# Without these, libtpu looks for real chips, and asks a cloud's metadata server about them.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_LOG_DIR="disabled")
os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost")

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tabulate import tabulate
from wscat_jax.launch import flags

from wscat_jax import config
from wscat_jax.attacks import ensemble, search
from wscat_jax.attacks.threat import Threat
from wscat_jax.evaluation import registry
from wscat_jax.methods import METHODS
from wscat_jax.models import Classifier, Network
from wscat_jax.models.classifier import shapes_of
from wscat_jax.training import memory
from wscat_jax.training.devices import AXIS
from wscat_jax.training.input_pipeline import FlatImages
from wscat_jax.training.state import StepSpec, first_state
from wscat_jax.training.step import train_step

SHAPE = (32, 32, 3)
NUM_CLASSES = 10
CHIP_BYTES = 16 * 2**30
ATTACK_BATCH = 4 * 256
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "collective-permute", "all-to-all")
COPIED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


def chips(on_cpu: bool) -> Any:
    if on_cpu:
        jax.config.update("jax_num_cpu_devices", 4)
        return jax.devices()
    return topologies.get_topology_desc(platform="tpu", topology_name="v5e:2x2").devices


def placed(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    where = NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)


def lower_step(spec: StepSpec, mesh: Mesh, num_images: int, batch_size: int) -> Any:
    """As `compile_train_step` does, but `pmap` takes only devices that exist."""
    key, shape = jax.random.key(0), jax.ShapeDtypeStruct
    state = jax.eval_shape(functools.partial(first_state, spec), key, shapes_of(spec.network))
    if spec.step.soft_labels and spec.method.teacher:
        state = state._replace(pseudo_label_probs=shape((num_images, NUM_CLASSES), np.float32))
    one = FlatImages.of(np.zeros((1, *SHAPE), np.uint8))
    images = dataclasses.replace(one, rows=shape((num_images, one.rows.size), np.uint8))
    copied = placed((state, key, images, shape((num_images,), np.int32)), mesh, COPIED)
    spread = jax.shard_map(
        functools.partial(train_step, spec),
        mesh=mesh,
        in_specs=(*[COPIED] * 4, SPLIT, COPIED),
        out_specs=COPIED,
        check_vma=False,
    )
    rows = placed(shape((batch_size,), np.int32), mesh, SPLIT)
    num_steps = placed(shape((), np.int32), mesh, COPIED)
    return jax.jit(spread, donate_argnums=0).lower(*copied, rows, num_steps)


def lower_attacks(network: Any, mesh: Mesh) -> Iterator[tuple[str, Any]]:
    model = placed(Classifier(network, shapes_of(network), ()), mesh, COPIED)
    images = np.zeros((ATTACK_BATCH, *SHAPE), np.float32)
    problem = placed(
        search.make_problem(jax.random.key(0), images, images[:, 0, 0, 0], Threat(0.03)),
        mesh,
        SPLIT,
    )
    yield "is_adversarial", jax.jit(search.is_adversarial).lower(model, (problem, problem.images))
    yield "cw", jax.jit(registry.cw).lower(model, problem)
    for name, member in ensemble.MEMBERS.items():
        carry = placed(jax.eval_shape(search.init_fn(member.init), model, problem), mesh, SPLIT)
        schedule_entry = placed(np.asarray(member.schedule[0]), mesh, COPIED)
        yield (
            name,
            jax.jit(search.step_fn(member.step)).lower(model, problem, carry, schedule_entry),
        )


def describe(compiled: Any) -> dict[str, Any]:
    text, cost = compiled.as_text(), compiled.cost_analysis()
    counts = collections.Counter(re.findall(r" ([a-z-]+?)(?:-start)?\(%", text))
    in_loops = re.findall(rf" (?:{'|'.join(COLLECTIVES)})(?:-start)?\(%.*/while/body", text)
    return {
        "temp_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "total_bytes": memory.compiled_bytes(compiled),
        "gflop": round(cost["flops"] / 1e9, 1),  # A loop's body counts once.
        "estimated_cycles": sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text))),
        "collectives": {name: counts[name] for name in COLLECTIVES if counts[name]},
        "collectives_in_loops": len(in_loops),
        "loops": counts["while"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="wrn-10-1")
    parser.add_argument("--num-images", type=int, default=50_000)
    parser.add_argument("--config", default="cifar10", help="such as cifar10:fast,fixmatch")
    parser.add_argument("--attacks", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--hlo", type=Path, help="a folder for the optimised programs")
    parser.add_argument("--cpu", action="store_true", help="rehearse with the CPU's compiler")
    args = parser.parse_args()
    settings = config.freeze(flags.load_config(args.config))
    network = Network(args.model, NUM_CLASSES, settings.data.mean, settings.data.std)
    spec = StepSpec(network, METHODS[settings.run.method], settings.loss, settings.step)
    mesh, figures = Mesh(chips(args.cpu), (AXIS,)), {}
    with mock.patch.object(jax, "default_backend", lambda: "tpu"):  # All takes the TPU's path.
        programs = [("step", lower_step(spec, mesh, args.num_images, settings.loop.batch_size))]
        programs += lower_attacks(network, mesh) if args.attacks else ()
    for name, lowered in programs:
        figures[name] = describe(compiled := lowered.compile())
        if args.hlo:
            args.hlo.mkdir(parents=True, exist_ok=True)
            (args.hlo / f"{name}.txt").write_text(compiled.as_text())
    print(tabulate([{"program": name, **row} for name, row in figures.items()], "keys"))
    sizes = {"num_images": args.num_images, "batch_size": settings.loop.batch_size}
    fits = all(row["total_bytes"] <= CHIP_BYTES for row in figures.values())
    facts = {"compiler": "cpu" if args.cpu else "tpu", "model": args.model, "config": args.config}
    facts |= {**sizes, "fits": fits}
    print(json.dumps({**facts, **figures.pop("step"), "attacks": figures}))


if __name__ == "__main__":
    main()
