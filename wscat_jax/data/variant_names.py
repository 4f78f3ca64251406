"""Recognises the altered variants of one photograph by the names that Roboflow gives them."""

import hashlib
import re

import numpy as np

from wscat_jax.data.hashes import NO_NAME
from wscat_jax.data.manifest import Manifest

VARIANT = re.compile(r"([^/]+)\.rf\.[0-9a-z]+\.\w+$", re.IGNORECASE)  # NAME_jpg.rf.HASH.jpg


def hashes(manifest: Manifest) -> dict[str, np.uint64]:
    """Returns a hash for each file, which the variants of a photograph share. Others get NO_NAME.

    Photographs of different classes often have one name, such as 1.jpg, so the class counts too.
    An unlabelled variant takes that of a labelled one.
    """
    photographs = {}
    labels: dict[str, str] = {}
    for name, entry in manifest.items():
        match = VARIANT.search(name) if ".rf." in name else None
        if match:
            photographs[name] = match[1]
            labels[match[1]] = labels.get(match[1]) or entry.label
    found = dict.fromkeys(manifest, NO_NAME)
    for name, photograph in photographs.items():
        text = f"{manifest[name].label or labels[photograph]}/{photograph}"
        found[name] = np.uint64(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]))
    return found
