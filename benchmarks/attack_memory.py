"""The device memory that AutoAttack holds, by the number of images.

It is the most bytes in live device arrays after any step. The compiled programs' scratch memory
comes on top and depends on the batch's shape alone; accelerators report the peak of both.
"""

from typing import Any
from unittest import mock

import inputs
import jax

from wscat_jax.attacks import ensemble, search
from wscat_jax.attacks.threat import Threat
from wscat_jax.runtime import batching
from wscat_jax.utils.pixels import to_float


def main() -> None:
    """Prints the bytes that are held on the device, for each number of images."""
    parser = inputs.parser(__doc__)
    parser.add_argument("--num-images", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--steps", type=int, default=2, help="of each member, on one target")
    args = parser.parse_args()
    classifier, test = inputs.load(args)
    held: list[int] = []

    def watched_fetch(batch: Any, count: int, fetch: Any = batching._fetch) -> Any:
        held.append(sum(array.nbytes for array in jax.live_arrays()))
        return fetch(batch, count)

    for size in args.num_images:
        held.clear()
        pixels, labels = test.take(slice(size))
        batch = search.make_batch(
            jax.random.key(args.seed), to_float(pixels), labels, Threat(inputs.EPSILON)
        )
        batcher = batching.Batcher(classifier, pixels.shape[1:])
        with mock.patch.object(batching, "_fetch", watched_fetch):
            for member in ensemble.MEMBERS.values():
                targets = min(member.num_targets, 1)
                short = member._replace(schedule=member.schedule[: args.steps], num_targets=targets)
                batch = batching.take(batch, search.run(short, batcher, batch)[1])
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        allocator = f", allocator's peak {peak:,}" if peak else ""
        print(
            f"{len(labels):6} images: {max(held):,} bytes in device arrays{allocator}", flush=True
        )


if __name__ == "__main__":
    main()
