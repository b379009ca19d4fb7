"""Start-up, memory, throughput and large photos for the shipped model, and the time of `fit`.

    python -m benchmarks.serving --photos DIR

DIR holds at least 1,000 JPEGs of about 400 px, as class/image. It needs Linux, and `wrk` on PATH,
which shares the cores with the server. Run it on an idle machine.
"""

import argparse
import io
import random
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from oodguard import Guard
from oodguard.folders import find_images
from oodguard.images import decode
from oodguard.machine import usable_cores
from tests.support.pictures import encode
from tests.support.processes import Server, oodguard

PHOTOS_SENT, PHOTOS_FITTED, CONNECTIONS = 500, 1000, 16
WRK_SCRIPT = """
local requests, next_index = {}, 0
function init(paths)
  for index, path in ipairs(paths) do
    requests[index] = wrk.format("POST", "/predict", {}, io.open(path, "rb"):read("*a"))
  end
end
function request()
  next_index = next_index % #requests + 1
  return requests[next_index]
end
"""


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def spread(values: list[float], digits: int = 0) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def start(scratch: Path) -> Server:
    server = Server("clothing", scratch / "state", scratch / "server.log", "--device=cpu")
    server.http.get("/readyz").raise_for_status()
    return server


def served_rate(server: Server, paths: list[Path], script: Path, duration: int) -> float:
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{duration}s", "-s", str(script), server.url]
    output = subprocess.check_output([*command, "--", *map(str, paths)], text=True)
    if "Non-2xx" in output or "Socket errors" in output:
        raise SystemExit(f"Requests failed:\n{output}")
    return float(re.findall(r"Requests/sec:\s*([\d.]+)", output)[0])


def bare_rate(guard: Guard, photos: list[bytes], batch: int) -> float:
    """Decode and run the graph on every core, with no HTTP, queue or verdict."""

    def work(first: int) -> None:
        chosen = photos[first : first + batch]
        guard.engine.run(np.stack([decode(photo, guard.manifest.input) for photo in chosen]))

    with ThreadPoolExecutor(usable_cores()) as pool:
        return len(photos) / seconds(lambda: list(pool.map(work, range(0, len(photos), batch))))


def phone_photo(paths: list[Path]) -> bytes:
    """Tile photos at their own size, so that all 12 MP carry real detail."""
    canvas, tiles = Image.new("RGB", (4000, 3000)), iter(paths)
    for left in range(0, 4000, 400):
        for top in range(0, 3000, 375):
            canvas.paste(Image.open(next(tiles)), (left, top))
    return bytes(encode(canvas, "JPEG", quality=90))


def measure_serving(paths: list[Path], scratch: Path, rounds: int) -> None:
    starts = [seconds(lambda: start(scratch).kill()) for _ in range(rounds)]
    print(f"Ready, s                        {spread(starts, 2)}")

    script = scratch / "post.lua"
    script.write_text(WRK_SCRIPT)
    guard, server = Guard.load("clothing", "cpu"), start(scratch)
    try:
        photos, served, bare = [path.read_bytes() for path in paths], [], []
        for _ in range(rounds):
            bare.append(max(bare_rate(guard, photos, size) for size in (1, guard.engine.max_batch)))
            served.append(served_rate(server, paths, script, duration=5))
        shares = [100 * one / other for one, other in zip(served, bare, strict=True)]
        print(f"Decode and graph, images/s      {spread(bare)}")
        print(f"Served, requests/s              {spread(served)}")
        print(f"  as % of decode and graph      {spread(shares)}")

        large, answered, full = phone_photo(paths), [], []
        for _ in range(5 * rounds):
            answered.append(1000 * seconds(lambda: server.predict(large).raise_for_status()))
            full.append(1000 * seconds(lambda: Image.open(io.BytesIO(large)).resize((224, 224))))
        print(f"12 MP, {len(large) / 1e6:.1f} MB: answered, ms     {spread(answered)}")
        print(f"  Pillow at full size, ms       {spread(full)}")

        status = Path(f"/proc/{server.process.pid}/status").read_text()
        peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
        print(f"Peak resident memory, MB        {peak:.0f}")
    finally:
        server.kill()


def measure_fit(paths: list[Path], scratch: Path) -> None:
    for index, path in enumerate(paths):
        folder = scratch / "photos" / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{index}{path.suffix}")
    command = ["fit", scratch / "photos", "-o", scratch / "bundle", "--preset=fast", "--device=cpu"]
    taken = seconds(lambda: oodguard(*command).check_returncode())
    print(f"fit on {len(paths):,} photos, s          {taken:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["serving", "fit"])
    arguments = parser.parse_args()
    paths = random.Random(0).sample(find_images(arguments.photos), PHOTOS_FITTED)
    print(f"{usable_cores()} cores; median (least to most)")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "fit":
            measure_serving(paths[:PHOTOS_SENT], Path(scratch), arguments.rounds)
        if arguments.only != "serving":
            measure_fit(paths, Path(scratch))


if __name__ == "__main__":
    main()
