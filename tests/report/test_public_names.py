"""Results are made to be shared, so they name no folder of the user's."""

import pytest

from tests.support import make_results

HUB = "facebook/dinov2-small"


@pytest.mark.parametrize(
    ("stored", "public"),
    [
        (None, None),
        (f"my_model and {HUB}", f"my_model and {HUB}"),
        ("/home/me/cats and dogs/client/extra.npz", "extra.npz"),
        ("/home/me/a and b and c/d and e/extra", "extra"),
        ("/home/me/cats and dogs.npz", "cats and dogs.npz"),
        ("gs://bucket/cats and dogs/extra.npz", "extra.npz"),
        (f"/home/me/cats and dogs/vit and {HUB}", f"vit and {HUB}"),
        (f"google/vit and /me/a and b/x.npz and {HUB}", f"google/vit and x.npz and {HUB}"),
        ("/me/cats and dogs/vit and /me/birds and bees/x.npz", "vit and x.npz"),
        # Two files of one folder, whose shared beginning was stored only once.
        ("/me/cats and dogs/client/a.npz and dogs/client/b.npz", "a.npz and b.npz"),
    ],
)
def test_only_the_last_name_of_each_path_is_left(stored, public):
    info = make_results({}, run={"model": HUB, "outside_data": stored}).info.without_paths()
    assert info.outside_data == public
    assert info.without_paths() == info
