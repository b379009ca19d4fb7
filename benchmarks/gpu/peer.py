"""A PyTorch server for one GPU: FastAPI processes that decode, and one process that batches.

Pixels and answers lie in shared memory, and only the number of a slot goes through a socket.
"""

import argparse
import asyncio
import json
import mmap
import os
import selectors
import socket
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from numpy.typing import NDArray

from benchmarks.speed.client import LOOPBACK
from benchmarks.speed.peers.reading import PillowReader
from benchmarks.speed.peers.setup import READY_SUFFIX, verdicts

SLOTS = 128  # For each front end. A slot's number fits in a byte.


def shared(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)


async def front_end(
    manifest: dict[str, Any],
    port: int,
    link: socket.socket,
    pixels: NDArray[np.uint8],
    outputs: NDArray[np.float32],
) -> None:
    app, read, free = FastAPI(), PillowReader(manifest, draft=True), asyncio.LifoQueue[int]()
    classes, threshold = manifest["classes"], manifest["calibration"]["threshold"]
    waiting: dict[int, asyncio.Future[None]] = {}
    for slot in range(SLOTS):
        free.put_nowait(slot)

    def wake() -> None:
        if not (slots := link.recv(SLOTS)):
            os._exit(1)  # The model's process has ended.
        for slot in slots:
            waiting.pop(slot).set_result(None)

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        photo, slot = await request.body(), await free.get()
        try:
            pixels[slot] = read(photo)
            waiting[slot] = asyncio.get_running_loop().create_future()
            link.send(bytes([slot]))
            await waiting[slot]
            row = outputs[slot : slot + 1]
            [verdict] = verdicts(row[:, 1:], row[:, 0], classes, threshold)
        finally:
            free.put_nowait(slot)
        return Response(json.dumps(verdict), media_type="application/json")

    asyncio.get_running_loop().add_reader(link, wake)
    listener = socket.create_server((LOOPBACK, port), backlog=1024, reuse_port=True)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_keep_alive=600)
    await uvicorn.Server(config).serve([listener])


def run_batches(
    given: argparse.Namespace,
    links: list[socket.socket],
    pixels: NDArray[np.uint8],
    outputs: NDArray[np.float32],
) -> None:
    """Run whatever has arrived as one batch."""
    from benchmarks.gpu.torch_guard import TorchGuard  # Front ends fork before torch loads.

    guard, selector = TorchGuard(given.bundle, given.device), selectors.DefaultSelector()
    for number, link in enumerate(links):
        selector.register(link, selectors.EVENT_READ, number)
    Path(os.environ["TMPDIR"], f"model{READY_SUFFIX}").touch()
    queue: list[tuple[int, int]] = []
    while True:
        for key, _ in selector.select(0 if queue else None):
            if not (slots := links[key.data].recv(SLOTS)):
                raise SystemExit("A front end has ended.")
            queue += [(key.data, slot) for slot in slots]
        batch, queue = queue[: given.batch], queue[given.batch :]
        for row, place in enumerate(batch):
            guard.staging[row] = pixels[place]
        logits, scores = guard.run_staged(len(batch))
        ends, places = np.array(batch).T
        outputs[ends, places] = np.column_stack([scores, logits])
        for end in set(ends.tolist()):
            links[end].sendall(bytes(places[ends == end].tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--device", required=True)
    for option in ("--port", "--front-ends", "--batch"):
        parser.add_argument(option, type=int, required=True)
    given = parser.parse_args()
    manifest = json.loads((given.bundle / "manifest.json").read_text())
    size, slots = manifest["input"], (given.front_ends, SLOTS)
    pixels = shared((*slots, size["height"], size["width"], 3), np.uint8)
    outputs = shared((*slots, 1 + len(manifest["classes"])), np.float32)
    links: list[socket.socket] = []
    for number in range(given.front_ends):
        near, far = socket.socketpair()
        links.append(near)
        if os.fork() == 0:
            for link in links:
                link.close()
            serving = front_end(manifest, given.port, far, pixels[number], outputs[number])
            with asyncio.Runner(loop_factory=uvicorn.Config("").get_loop_factory()) as runner:
                runner.run(serving)
            os._exit(0)
        far.close()
    run_batches(given, links, pixels, outputs)


if __name__ == "__main__":
    main()
