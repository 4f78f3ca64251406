"""How many images survive each member of AutoAttack alone, beside the reference's counts."""

import inputs
import numpy as np

from wscat_jax import evaluate

REFERENCE_NAMES = {
    "apgd_ce": "apgd_ce",
    "apgd_targeted": "apgd_t",
    "fab_targeted": "fab_t",
    "square": "square",
}


def main() -> None:
    """Prints each attack's survivors beside those of the reference."""
    parser = inputs.parser(__doc__)
    parser.add_argument("--reference", default=inputs.SHARED / "reference/autoattack.npz")
    args = parser.parse_args()
    classifier, test = inputs.load(args)
    reference = np.load(args.reference)
    examples = test.take(slice(len(reference["natural"])))
    attacks = list(REFERENCE_NAMES)
    results = evaluate(
        classifier, *examples, epsilon=inputs.EPSILON, attacks=attacks, seed=args.seed
    )
    outcomes = results.outcomes | {"autoattack": np.all([*results.outcomes.values()], axis=0)}
    for name, survivors in outcomes.items():
        expected = reference[REFERENCE_NAMES.get(name, name)].sum()
        print(f"{name:14} {survivors.sum():4} of {len(survivors)}, reference {expected}")


if __name__ == "__main__":
    main()
