"""Check oodguard on a GPU, in under ten minutes. It needs Linux, and downloads nothing.

    pip install '.[train,cuda,bench]'
    oodguard fit photos -o models/shop
    python -m benchmarks.gpu models/shop held-out-photos

  parity    each graph's scores and verdicts against the CPU's, and its speed
  speed     requests a second over HTTP, beside a PyTorch server
  torch     the network's speed in PyTorch alone, to set beside the graphs'
  train, harden, evaluate    a few steps of each command

A part runs if its libraries are installed, and its failure does not stop the others. The exit
status is 1 if any part failed. Speed below the target is reported, and is no failure.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from shutil import which

from benchmarks.speed import ENVIRONMENT
from benchmarks.speed.peers.setup import describe_processor
from oodguard.runtime.machine import usable_cores

TORCH = ("torch", "torchvision", "timm")
TRAINING = (*TORCH, "jinja2", "matplotlib", "onnx", "onnx_ir", "onnxscript", "sklearn")
# Each part's function, and the libraries that it needs beyond oodguard's own.
PARTS = {
    "parity": ("parity:check", ()),
    "speed": ("serving:compare", ("psutil",)),
    "torch": ("torch_guard:time_alone", TORCH),
    "train": ("jobs:train", TRAINING),
    "harden": ("jobs:harden", TRAINING),
    "evaluate": ("jobs:evaluate", TRAINING),
}
GRACE_SECONDS = 10


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("bundle", type=Path, help="made by fit, with its torch weights")
    parser.add_argument("photos", type=Path, help="200 or more, as class/image, not fitted on")
    parser.add_argument("--part", nargs="+", action="extend", choices=PARTS, help="else all")
    parser.add_argument("--outliers", type=Path, help="foreign photos; else synthetic ones")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--limit", type=int, default=256, help="the most photos compared or sent")
    parser.add_argument("--seconds", type=float, default=2, help="of load in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, help="oodguard's; else it chooses")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each part")
    parser.add_argument("--inside", choices=PARTS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    for name in ("bundle", "photos", "outliers"):
        if folder := getattr(given, name):
            if not folder.is_dir():
                parser.error(f"{folder} is not a folder")
            setattr(given, name, folder.resolve())
    return given


def describe_gpu() -> str:
    if not which("nvidia-smi"):
        return "no nvidia-smi"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.partition("\n")[0]


def run_part(part: str, timeout: float) -> str:
    """In a process of its own, since a fault in CUDA can crash one, or spoil it for good."""
    if missing := [name for name in PARTS[part][1] if not find_spec(name)]:
        return f"skipped, for lack of {', '.join(missing)}"
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", *sys.argv[1:], f"--inside={part}"]
    variables = {**ENVIRONMENT, "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, env=variables, process_group=0) as process:
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            return f"FAILED: unfinished after {timeout:g} s"
        finally:
            # An interrupt first, so that it stops the servers that it started.
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED with status {status}" if status else "passed"


def main() -> None:
    given = parse()
    if given.inside:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        resolve_name(f"benchmarks.gpu.{PARTS[given.inside][0]}")(given)
        return
    device = describe_gpu() if given.device == "cuda" else "the CPU"
    print(f"{given.bundle.name} on {device}; {usable_cores()} cores of {describe_processor()}")
    failed = False
    for part in dict.fromkeys(given.part or PARTS):
        print(f"\n## {part}", flush=True)
        started = time.perf_counter()
        outcome = run_part(part, given.timeout)
        print(f"{part}: {outcome} ({time.perf_counter() - started:.0f} s)", flush=True)
        failed |= outcome.startswith("FAILED")
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
