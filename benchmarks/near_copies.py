"""How many near-copies are found, how many unrelated images are taken for copies, and the cost.

Each figure is the share of test images that an audit leaves out. The thresholds were chosen on
training images, so the images that are altered or judged here are the test images.
"""

import argparse
import gzip
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from wscat_jax.data import dataset, image_io, near_copies, sources, thumbnails
from wscat_jax.data.prepared import prepare
from wscat_jax.settings import DataSettings

RNG = np.random.default_rng(0)


def saved_again(image: Image.Image, quality: int) -> Image.Image:
    """Returns the image as it comes back from a JPEG file."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def cropped(image: Image.Image, fraction: float) -> Image.Image:
    """Returns the image less that fraction of its width and height, at a random place."""
    left, top = RNG.random(2) * fraction * image.size
    width, height = (1 - fraction) * np.array(image.size)
    return image.crop((left, top, left + width, top + height))


def noisy(image: Image.Image) -> Image.Image:
    """Returns the image with Gaussian noise of 10 grey levels."""
    return Image.fromarray(RNG.normal(np.asarray(image), 10).clip(0, 255).astype(np.uint8))


def stamped(image: Image.Image) -> Image.Image:
    """Returns the image with a white box over 4% of it, near a corner."""
    copy, (width, height) = image.copy(), image.size
    box = 0.6 * width, 0.8 * height, 0.92 * width, 0.925 * height
    ImageDraw.Draw(copy).rectangle(box, "white")
    return copy


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG of quality 30": lambda x: saved_again(x, 30),
    "a quarter of the size": lambda x: x.resize((x.width // 4, x.height // 4)),
    "mirrored": ImageOps.mirror,
    "mirrored, halved and JPEG": lambda x: saved_again(ImageOps.mirror(x).reduce(2), 60),
    "20% brighter or darker": lambda x: ImageEnhance.Brightness(x).enhance(RNG.choice([0.8, 1.2])),
    "noise of 10 grey levels": noisy,
    "blurred by 2 pixels": lambda x: x.filter(ImageFilter.GaussianBlur(2)),
    "rotated by 3 degrees": lambda x: x.rotate(3, Image.Resampling.BILINEAR),
    "cropped by 5%": lambda x: cropped(x, 0.05),
    "rotated by 5 degrees": lambda x: x.rotate(5, Image.Resampling.BILINEAR),
    "cropped by 10%": lambda x: cropped(x, 0.1),
    "a white box over 4%": stamped,
}


def report(title: str, path: Path) -> None:
    """Prints how many of the test images at `path` an audit leaves out."""
    split = prepare(DataSettings(path=str(path)), 0, load_mode=sources.LoadMode.TEST).split
    count, total = len(split.unscored), len(split.unscored) + len(split.test)
    print(f"{title}: {count} of {total} left out, {count / total:.2%}", flush=True)


def photographs(root: Path, scratch: Path) -> None:
    """Reports on the folder as it is, and then with altered copies in place of its test images."""
    report("Photographs, unrelated", root)
    shape = image_io.choose_shape(image_io.find(root / "train"))
    originals = image_io.find(root / "test")
    files = [*image_io.find(root / "train"), *image_io.find(root / "unlabeled"), *originals]
    train = np.stack(list(image_io.decode(files, shape)))
    for title, change in CHANGES.items():
        altered = (np.asarray(change(Image.open(path).convert("RGB"))) for path in originals)
        test = np.empty((len(originals), *shape), np.uint8)
        image_io.resize_into(test, altered)
        report_arrays(f"Photographs, {title}", train, test, scratch)


def report_arrays(title: str, train: np.ndarray, test: np.ndarray, scratch: Path) -> None:
    """Reports on these images as an `.npz` file."""
    path = scratch / "images.npz"
    np.savez(path, x_train=train, x_test=test, y_test=np.arange(len(test)) % 2)
    report(title, path)


def read_fashion(path: Path) -> np.ndarray:
    """Returns the images of one of Fashion-MNIST's files."""
    return np.frombuffer(gzip.decompress(path.read_bytes())[16:], np.uint8).reshape(-1, 28, 28)


def time_search(count: int) -> None:
    """Prints the time to group so many smooth random images, a hundredth of which are copies."""
    coarse = RNG.integers(0, 256, (count, 8, 8, 1), np.uint8)
    num_copies = count // 100
    coarse[-num_copies:] = 0.9 * coarse[:num_copies, :, ::-1]
    start, processor = time.monotonic(), time.process_time()
    small = thumbnails.of_images(coarse)
    first, _ = near_copies.Judge(small).groups(small)
    found = np.mean(first[-num_copies:] == first[:num_copies])
    print(
        f"{count} images: {time.monotonic() - start:.1f} s, {time.process_time() - processor:.1f} "
        f"s of processor time, {found:.1%} of the copies found",
        flush=True,
    )


def main() -> None:
    """Measures the digits, and whatever else the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder with train/, unlabeled/ and test/")
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's .gz files")
    parser.add_argument(
        "--sizes", type=int, nargs="*", default=[], help="numbers of images to time"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        digits = dataset.to_arrays(sources.load(DataSettings(name="digits")))
        # One image is dropped, since the complete digits count as a published split.
        report_arrays("Digits, unrelated", digits["x_train"][1:], digits["x_test"], scratch)
        if args.fashion:
            train = read_fashion(args.fashion / "train-images-idx3-ubyte.gz")
            test = read_fashion(args.fashion / "t10k-images-idx3-ubyte.gz")
            report_arrays("Fashion-MNIST, unrelated", train, test, scratch)
        if args.photos:
            photographs(args.photos, scratch)
    for count in args.sizes:
        time_search(count)


if __name__ == "__main__":
    main()
