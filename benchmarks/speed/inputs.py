"""The photos and bundles that are timed, and the arguments that say where they are."""

import argparse
import io
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from benchmarks.speed.figures import note
from benchmarks.speed.processes import OODGUARD, run_timed
from oodguard.folders import find_images

CLOTHING = Path("clothing/train")
CIFAR = Path("cifar10/test")
FLOWERS = Path("flowers/flower_photos")
SMALL_BUNDLE = "32px"
# A transformer is slow to fit on the whole set, whose photos would add under 1% to its work.
FITTED_PHOTOS = {"balanced": 400, "best": 400, "max": 200}
CAMERA_SIZE, TILE_SIZE, CAMERA_QUALITY = (4000, 3000), (400, 300), 93


def absolute(text: str) -> Path:
    return Path(text).resolve()


def argument_parser(description: str | None, *, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=absolute, help="the sets that docs/atom-results.md lays out")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def add_work_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work", type=absolute, help="a folder for what later runs use again")


def sample(folder: Path, count: int) -> list[Path]:
    paths = find_images(folder)
    if len(paths) < count:
        raise SystemExit(f"{folder} has {len(paths)} images, and {count} are needed.")
    return random.Random(0).sample(paths, count)


def contents(paths: Sequence[Path]) -> list[bytes]:
    return [path.read_bytes() for path in paths]


def encode(image: Image.Image, file_format: str = "JPEG", **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def mosaic(paths: Sequence[Path], size: tuple[int, int], seed: int) -> Image.Image:
    """Tile photos at about their own size: an enlargement has no detail, and decodes too fast."""
    canvas, draw = Image.new("RGB", size), random.Random(seed)
    for left in range(0, size[0], TILE_SIZE[0]):
        for top in range(0, size[1], TILE_SIZE[1]):
            with Image.open(draw.choice(paths)) as tile:
                canvas.paste(tile.resize(TILE_SIZE), (left, top))
    return canvas


def camera_photos(data: Path, folder: Path, count: int) -> list[bytes]:
    """12 MP JPEGs of a few megabytes each, made now unless `folder` has them."""
    folder.mkdir(parents=True, exist_ok=True)
    paths, files = find_images(data / CLOTHING), [folder / f"{n}.jpg" for n in range(count)]
    for seed, file in enumerate(files):
        if not file.exists():
            file.write_bytes(encode(mosaic(paths, CAMERA_SIZE, seed), quality=CAMERA_QUALITY))
    return contents(files)


def link_into(folder: Path, paths: Sequence[Path]) -> Path:
    """Make `folder` a class/image set of links to `paths`."""
    for index, path in enumerate(paths):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / path.parent.name / f"{index}{path.suffix}").symlink_to(path)
    return folder


def made_bundle(data: Path, work: Path, name: str) -> Path:
    """The bundle of a preset, or SMALL_BUNDLE, made now unless `work` has it."""
    bundle = work / "bundles" / name
    if not bundle.exists():
        note(f"Making the bundle {name}")
        bundle.parent.mkdir(parents=True, exist_ok=True)
        if name == SMALL_BUNDLE:
            # Its speed does not depend on how well it is trained.
            job = ("train", "standard", data / CIFAR, "--network=small", "--epochs=0.1")
            run_timed(*OODGUARD, *job, f"--cache={work / 'cache'}", "-o", bundle)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                photos = data / CLOTHING.parent
                if count := FITTED_PHOTOS.get(name):
                    photos = link_into(Path(scratch), sample(data / CLOTHING, count))
                fit = run_timed(*OODGUARD, "fit", photos, f"--preset={name}", "-o", bundle)
            note(fit.errors + fit.output)
    return bundle
