"""Compiles the training steps and the attacks for accelerators that this machine does not have.

    pip install ".[gpu]"
    python benchmarks/compile_check.py --gpu-spec=../shared/reference/h100.txtpb

The spec describes a GPU to XLA, which then compiles for one and for eight of them. Where libtpu is
installed, it also compiles for four TPU v5e chips. Nothing is run: the figures are the compiler's,
for one device, and leave out cuDNN's workspace. The last line is JSON. The exit status is 1 if a
program does not compile.
"""

import argparse
import collections
import dataclasses
import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

# Without these, libtpu looks for real chips, and asks a cloud's metadata server about them.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_LOG_DIR="disabled")
os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost")

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tabulate import tabulate
from wscat_jax.launch import flags

from wscat_jax import config
from wscat_jax.attacks import adaptive, ensemble, gradient, registry, search
from wscat_jax.attacks.threat import NORMS, Threat
from wscat_jax.methods import METHODS
from wscat_jax.models import Classifier, Network, pretrained, source
from wscat_jax.models.classifier import variable_shapes
from wscat_jax.pipeline import auto_config
from wscat_jax.runtime import batching
from wscat_jax.training import memory
from wscat_jax.training.devices import AXIS
from wscat_jax.training.input_pipeline import FlatImages
from wscat_jax.training.state import StepSpec, state_from_variables
from wscat_jax.training.step import train_step

CONFIGS = "cifar10:wscat", "cifar10:fast", "custom:finetune"
NUM_CLASSES = 10
NUM_IMAGES = 50_000
NUM_PHOTOS = 5_000
TPU_BYTES = 16 * 2**30
JAX_SHARE = 0.75  # Of a GPU's memory.
COLLECTIVES = "all-reduce", "all-gather", "reduce-scatter", "collective-permute", "all-to-all"
COPIED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)

Programs = Iterator[tuple[str, int, Callable[[], Any]]]  # A name, a batch size, and its lowering.


class Target(NamedTuple):
    """A set of devices to compile for, with the memory that JAX may use on each."""

    name: str
    backend: str
    mesh: Mesh
    device_bytes: int


class Recipe(NamedTuple):
    """A config's training step, with the sizes of its data."""

    spec: StepSpec
    image_shape: tuple[int, ...]
    num_images: int
    batch_size: int


def targets(gpu_spec: Path | None, counts: list[int]) -> Iterator[Target]:
    """Yields a mesh of each of the `counts` of GPUs, and one of TPUs if libtpu is installed."""
    if gpu_spec:
        text = gpu_spec.read_text()
        (size,) = re.findall(r"device_memory_size: (\d+)", text)
        for count in counts:
            gpus = topologies.get_topology_desc(
                platform="cuda", target_config=text, topology=f"1x1x{count}"
            )
            mesh = Mesh(gpus.devices, (AXIS,))
            yield Target(f"{count} x {gpu_spec.stem}", "gpu", mesh, int(JAX_SHARE * int(size)))
    if importlib.util.find_spec("libtpu"):
        chips = topologies.get_topology_desc(platform="tpu", topology_name="v5e:2x2")
        yield Target("4 x v5e", "tpu", Mesh(chips.devices, (AXIS,)), TPU_BYTES)


def recipe(name: str, overrides: dict[str, str]) -> Recipe:
    """Returns the student's step of the config `name`, with the sizes that an accelerator gets."""
    settings = config.freeze(config.update(flags.load_config(name), overrides))
    student, method = source.parse(settings.model), METHODS[settings.method]
    if not student.is_pretrained:
        network = Network(student.name, NUM_CLASSES, settings.data.mean, settings.data.std)
        spec = StepSpec.of(network, method, settings)
        return Recipe(spec, (32, 32, 3), NUM_IMAGES, settings.train.batch_size)
    side, num_blocks = auto_config.finetuning_size(student)
    vit, _ = pretrained.for_finetuning(student, NUM_CLASSES, (side, side, 3), num_blocks)
    spec = StepSpec.of(vit, method, settings.updated({"data.crop_padding": side // 16}))
    return Recipe(spec, vit.image_shape, NUM_PHOTOS, auto_config.ACCELERATOR_FINETUNING.batch_size)


def placed(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Returns the shapes of the tree's arrays, sharded over the `mesh` as `spec` says."""
    where = NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)


def lower_step(recipe: Recipe, mesh: Mesh) -> Any:
    """Lowers the training step for the `mesh`.

    It uses `shard_map` where `compile_train_step` uses `pmap`, which takes only devices that exist.
    """
    spec, count, key, features = recipe.spec, recipe.num_images, jax.random.key(0), None
    if spec.step.feature_distillation:
        features = ShapeDtypeStruct((count, spec.network.config.hidden_size), np.float16)
    state = jax.eval_shape(
        functools.partial(state_from_variables, spec), key, variable_shapes(spec.network), features
    )
    if spec.step.soft_labels:
        probs = ShapeDtypeStruct((count, NUM_CLASSES), np.float32)
        state = state._replace(pseudo_label_probs=probs)
    one = FlatImages.of(np.zeros((1, *recipe.image_shape), np.uint8))
    images = dataclasses.replace(one, rows=ShapeDtypeStruct((count, one.rows.size), np.uint8))
    copied = placed((state, key, images, ShapeDtypeStruct((count,), np.int32)), mesh, COPIED)
    spread = jax.shard_map(
        functools.partial(train_step, spec),
        mesh=mesh,
        in_specs=(*[COPIED] * 4, SPLIT, COPIED),
        out_specs=COPIED,
        check_vma=False,
    )
    rows = placed(ShapeDtypeStruct((recipe.batch_size,), np.int32), mesh, SPLIT)
    num_steps = placed(ShapeDtypeStruct((), np.int32), mesh, COPIED)
    return jax.jit(spread, donate_argnums=0).lower(*copied, rows, num_steps)


def attack_programs(recipe: Recipe, target: Target, norm: str) -> Programs:
    """Yields the attacks' programs, at the batch size that they would choose on an empty device."""
    network, mesh = recipe.spec.network, target.mesh
    weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), variable_shapes(network))
    classifier = Classifier(network, weights, ())
    size = mesh.size * batching.default_size(
        classifier, recipe.image_shape, None, target.device_bytes
    )
    images = np.broadcast_to(np.float32(0), (size, *recipe.image_shape))
    threat = Threat(NORMS[norm].usual_epsilon, norm=norm)
    batch = search.make_batch(jax.random.key(0), images, np.zeros(size), threat)
    model, batch = placed(classifier, mesh, COPIED), placed(batch, mesh, SPLIT)

    def lower(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        jitted = jax.jit(function, out_shardings=NamedSharding(mesh, SPLIT))
        return functools.partial(jitted.lower, model, *arguments)

    yield "is_adversarial", size, lower(search.is_adversarial, (batch, batch.images))
    yield "fgsm", size, lower(functools.partial(registry.apply, gradient.fgsm), batch)
    for attack in gradient.pgd, gradient.cw:
        rolled = functools.partial(registry.apply, attack, unroll=False)
        yield attack.__name__, size, lower(rolled, batch)
    searches = {"apgd_adaptive": adaptive.ROUNDS[0].search(), **ensemble.MEMBERS}
    for name, member in searches.items():
        carry = placed(jax.eval_shape(search.init_fn(member.init), model, batch), mesh, SPLIT)
        entry = placed(np.asarray(member.schedule[0]), mesh, COPIED)
        yield name, size, lower(search.step_fn(member.step), batch, carry, entry)


def programs(recipe: Recipe, target: Target, norm: str) -> Programs:
    """Yields the training step's program, and then those of the attacks."""
    yield "step", recipe.batch_size, functools.partial(lower_step, recipe, target.mesh)
    yield from attack_programs(recipe, target, norm)


def measure(lower: Callable[[], Any]) -> dict[str, Any]:
    """Compiles a program, and returns its memory and its collectives, or else its error."""
    try:
        compiled = lower().compile()
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error).partition("\n")[0][:200]}
    gib = round(memory.compiled_bytes(compiled) / 2**30, 2)
    return {"gib": gib, "collectives": dict(collectives(compiled.as_text()))}


def collectives(text: str) -> collections.Counter[str]:
    """Returns how often one call of a compiled program runs each collective.

    A collective in a loop counts once for each turn of the loop.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    @functools.cache
    def count(name: str) -> collections.Counter[str]:
        found = re.findall(rf" ({'|'.join(COLLECTIVES)})(?:-start)?\(%", bodies[name])
        counts = collections.Counter(found)
        for line in bodies[name].splitlines():
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for inner in re.findall(r"(?:body|calls|to_apply)=%([\w.-]+)", line):
                counts.update(
                    {k: n * int(turns[1] if turns else 1) for k, n in count(inner).items()}
                )
        return counts

    return count(re.findall(r"^ENTRY %(\S+)", text, re.M)[0])


def main() -> int:
    """Compiles every program for every target, prints the figures, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-spec", type=Path, metavar="FILE", help="a GPU's target config")
    parser.add_argument("--num-gpus", type=flags.integers, default="1,8")
    parser.add_argument("--configs", nargs="+", default=CONFIGS)
    parser.add_argument("--programs", nargs="+", help="such as step apgd_ce; by default, all")
    parser.add_argument("--norm", choices=NORMS, default="linf", help="of the attacks")
    parser.add_argument("--attack-statistics", choices=("own", "clean"), help="of the step")
    args, rows = parser.parse_args(), []
    overrides = (
        {"train.attack_statistics": args.attack_statistics} if args.attack_statistics else {}
    )
    for target in targets(args.gpu_spec, args.num_gpus):
        jax.clear_caches()  # What is traced depends on the backend.
        with mock.patch.object(jax, "default_backend", return_value=target.backend):
            for name in args.configs:
                for program, size, lower in programs(recipe(name, overrides), target, args.norm):
                    if program in (args.programs or [program]):
                        row = {"devices": target.name, "config": name, "program": program}
                        rows.append(row | {"batch_size": size} | measure(lower))
                        print(*rows[-1].values(), file=sys.stderr, flush=True)
    if not rows:
        parser.error("There is nothing to compile. Give --gpu-spec, or install libtpu.")
    print(tabulate(rows, "keys"))
    print(json.dumps({"jax": jax.__version__, "programs": rows}))
    return any("error" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
