import numpy as np

from wscat_jax.training.input_pipeline import Sampler


def test_batches_cycle_through_the_labels_and_depend_only_on_the_step():
    def sampler():
        return Sampler(
            np.arange(25), np.arange(25, 99), batch_size=128, unlabeled_fraction=0.92, seed=1
        )

    running = sampler()
    batches = np.stack([running.rows(step) for step in range(25)])
    passes = batches[:, :11].reshape(11, 25)
    assert (np.sort(passes) == np.arange(25)).all()
    assert len({tuple(order) for order in passes}) == 11
    assert set(batches[:, 11:].ravel()) == set(range(25, 99))
    np.testing.assert_array_equal(sampler().rows(17), batches[17])
