"""A peer's model behind LitServe."""

import argparse
from typing import Annotated, Any

import litserve  # type: ignore[import-untyped]
from fastapi import Body

from benchmarks.speed.peers.setup import (
    BATCH_WAIT_MS,
    TIMEOUT_SECONDS,
    given_settings,
    load_model,
)

WORKERS_PER_FRONT_END = 2


class Judge(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self.model = load_model()

    # The annotation asks for the raw body, which spares it multipart and base64.
    def decode_request(self, request: Annotated[bytes, Body()]) -> Any:
        return self.model.prepare(request)

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, inputs: Any) -> Any:
        if self.max_batch_size > 1:
            return self.model.judge(inputs)
        return self.model.judge([inputs])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    settings = given_settings()
    wait = BATCH_WAIT_MS / 1000 if settings.batch > 1 else 0
    server = litserve.LitServer(
        Judge(max_batch_size=settings.batch, batch_timeout=wait),
        accelerator="cpu",
        devices=1,
        workers_per_device=settings.workers,
        timeout=TIMEOUT_SECONDS,
        fast_queue=settings.fast_queue,
    )
    server.run(
        host="127.0.0.1",
        port=parser.parse_args().port,
        num_api_servers=max(1, settings.workers // WORKERS_PER_FRONT_END),
        log_level="warning",
        generate_client_file=False,
        timeout_keep_alive=TIMEOUT_SECONDS,
    )


if __name__ == "__main__":
    main()
