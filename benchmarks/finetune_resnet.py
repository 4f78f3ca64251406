"""Fine-tunes a Hugging Face ResNet on `train/CLASS/`, with no thought for attacks.

It makes the kind of model that a user already has, for the figures of `docs/existing-model.md`.
Only the last stage and a new head train, so the earlier stages run once.
"""

import argparse
from pathlib import Path

import torch
import transformers
from PIL import Image

from wscat_jax.data import image_io

EPOCHS, BATCH_SIZE = 6, 20


def main() -> None:
    """Fine-tunes the model, and saves it with its image processor."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    paths = [*map(Path, image_io.find(args.photos / "train"))]
    names = sorted({path.parent.name for path in paths})
    labels = torch.tensor([names.index(path.parent.name) for path in paths])
    processor = transformers.AutoImageProcessor.from_pretrained(args.model)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        args.model, id2label=dict(enumerate(names)), ignore_mismatched_sizes=True
    ).eval()
    *early, last = model.resnet.encoder.stages
    frozen = torch.nn.Sequential(model.resnet.embedder, *early)
    tuned = torch.nn.Sequential(last, model.resnet.pooler, model.classifier)
    with torch.no_grad():
        pixels = (processor(Image.open(path), return_tensors="pt").pixel_values for path in paths)
        inputs = torch.cat([*map(frozen, pixels)])
    groups = [{"params": part.parameters()} for part in (last, model.classifier)]
    optimizer = torch.optim.AdamW(groups)
    batches = [b for _ in range(EPOCHS) for b in torch.randperm(len(paths)).split(BATCH_SIZE)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-4, 1e-2], len(batches))
    for rows in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(tuned(inputs[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        schedule.step()
    print(f"The last batch's loss is {loss.item():.3f}.")
    model.save_pretrained(args.out)
    processor.save_pretrained(args.out)


if __name__ == "__main__":
    main()
