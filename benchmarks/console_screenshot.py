"""Take the README's screenshot of the console, with the shipped clothing model.

    python -m benchmarks.console_screenshot --photos DIR

DIR holds `clothing/test/CLASS/` and `flowers/`. Only the clothing photos, which are CC0, are shown;
the flowers are part of the traffic. It needs Chromium, and looks best with the Inter font.
"""

import argparse
import io
import random
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

from benchmarks.faults import serving
from oodguard.folders import find_images
from tests.support.processes import ROOT, Server

CLOTHES, FLOWERS = 300, 24
SHOWN_CLASSES = ("t-shirt", "shoes", "dress", "hat", "pants", "outwear")
WIDTH, HEIGHT, SCALE = 1200, 1000, 1.5


def send_traffic(server: Server, photos: Path) -> None:
    draw = random.Random(0)
    paths = draw.sample(find_images(photos / "clothing/test"), CLOTHES)
    paths += draw.sample(find_images(photos / "flowers"), FLOWERS)
    draw.shuffle(paths)
    server.predict_all(path.read_bytes() for path in paths)


def screenshot(server: Server, photos: Path) -> bytes:
    shown = [find_images(photos / "clothing/test" / name)[0] for name in SHOWN_CLASSES]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(
            viewport={"width": WIDTH, "height": HEIGHT}, device_scale_factor=SCALE
        )
        page.goto(server.url)
        page.set_input_files("#file", shown)
        expect(page.locator("#traffic")).to_contain_text(f"{CLOTHES + FLOWERS + len(shown)} images")
        page.fill("#rate", "10")
        expect(page.locator("#apply")).to_be_enabled()
        page.locator("#rate").blur()
        bottom = page.evaluate("document.querySelector('.panel').getBoundingClientRect().bottom")
        return page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + 12})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=ROOT / "docs/console.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, serving("clothing", Path(folder)) as server:
        send_traffic(server, options.photos)
        png = screenshot(server, options.photos)
    # A palette makes the file much smaller. The octree keeps the colours of thin lines.
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    picture.quantize(256, Image.Quantize.FASTOCTREE, kmeans=8).save(options.output, optimize=True)


if __name__ == "__main__":
    main()
