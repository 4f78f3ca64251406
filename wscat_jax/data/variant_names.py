"""Recognises the altered variants of one photograph by the file names that Roboflow gives them."""

import hashlib
import re

import numpy as np

from wscat_jax.data.hashes import NO_NAME, SHORT_HASH_BYTES
from wscat_jax.data.manifest import Manifest

# A variant is called PHOTOGRAPH.rf.HASH.SUFFIX, as in IMG_12_jpg.rf.0a1b2c.jpg.
VARIANT = re.compile(r"(?P<photograph>[^/]+)\.rf\.[0-9a-z]+\.\w+$", re.IGNORECASE)


def hashes(manifest: Manifest) -> dict[str, np.uint64]:
    """Returns a hash for each file's name, which is equal for all the variants of one photograph.

    A file that is not named as a variant gets `NO_NAME`. Photographs of different classes often
    share a name, such as 1.jpg, so the class is hashed too. An unlabelled variant takes the class
    of the first labelled variant with the same name.
    """
    photograph_of_file = {}
    label_of_photograph: dict[str, str] = {}
    for name, entry in manifest.items():
        match = VARIANT.search(name) if ".rf." in name else None
        if match:
            photograph = match["photograph"]
            photograph_of_file[name] = photograph
            if not label_of_photograph.get(photograph):
                label_of_photograph[photograph] = entry.label
    name_hashes = dict.fromkeys(manifest, NO_NAME)
    for name, photograph in photograph_of_file.items():
        label = manifest[name].label or label_of_photograph[photograph]
        digest = hashlib.sha256(f"{label}/{photograph}".encode()).digest()
        name_hashes[name] = np.uint64(int.from_bytes(digest[:SHORT_HASH_BYTES]))
    return name_hashes
