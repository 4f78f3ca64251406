"""An ordinary PyTorch classifier of digits, which the tutorial on measuring a model attacks.

python examples/digits_in_pytorch.py
wscat evaluate --model=examples.digits_in_pytorch:load --config.data.path=digits.npz --workdir=audit

The first command writes digits.npz and digits.pt into the current folder. It needs the torch extra.
"""

from importlib import resources
from pathlib import Path

import numpy as np
import torch

NUM_STEPS = 300


def build() -> torch.nn.Module:
    """Returns an untrained network for images [B, 1, 8, 8] in [0, 1]."""
    return torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    )


def load() -> torch.nn.Module:
    """Returns the trained network. `wscat evaluate --model` calls this function."""
    model = build()
    model.load_state_dict(torch.load("digits.pt"))
    return model


def main() -> None:
    """Saves the digits and a network that is trained on them, without any attack."""
    content = (resources.files("wscat_jax.data") / "digits.npz").read_bytes()
    Path("digits.npz").write_bytes(content)
    with np.load("digits.npz") as arrays:
        images = torch.tensor(arrays["x_train"]).reshape(-1, 1, 8, 8) / 255
        labels = torch.tensor(arrays["y_train"]).long()

    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(NUM_STEPS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torch.save(model.state_dict(), "digits.pt")


if __name__ == "__main__":
    main()
