from wscat_jax.training import history


def test_catastrophic_overfitting_is_told_from_noise_and_from_divergence():
    def warnings(*pairs):
        epochs = [{"val_natural": natural, "val_cw": cw} for natural, cw in pairs]
        return history.overfitting_warnings([e | {"epoch": n} for n, e in enumerate(epochs, 1)])

    assert "from 40.0% to 3.0% by epoch 3" in warnings((60, 30), (70, 40), (80, 3))[0]
    assert not warnings((60, 30), (70, 40), (80, 33))
    assert not warnings((20, 6), (30, 1))
    assert not warnings((70, 40), (12, 8))
