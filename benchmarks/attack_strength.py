"""How many images survive each member of AutoAttack alone, beside the reference's counts."""

import inputs
import numpy as np

from wscat_jax.evaluation.evaluator import Evaluator

REFERENCE_NAMES = {
    "apgd_ce": "apgd_ce",
    "apgd_targeted": "apgd_t",
    "fab_targeted": "fab_t",
    "square": "square",
}


def main() -> None:
    parser = inputs.parser(__doc__)
    parser.add_argument("--reference", default=inputs.SHARED / "reference/autoattack.npz")
    args = parser.parse_args()
    classifier, test = inputs.load(args)
    reference = np.load(args.reference)
    examples = test.take(slice(len(reference["natural"])))
    evaluator = Evaluator(classifier, examples, epsilon=inputs.EPSILON, seed=args.seed)

    def show(name: str, survivors: np.ndarray) -> None:
        theirs = reference[REFERENCE_NAMES.get(name, name)].sum()
        print(f"{name:14} {survivors.sum():4} of {len(survivors)}, reference {theirs}", flush=True)

    survivors = evaluator.natural()
    show("natural", survivors)
    for name in REFERENCE_NAMES:
        alone = evaluator.member(name)
        survivors = survivors & alone
        show(name, alone)
    show("autoattack", survivors)


if __name__ == "__main__":
    main()
