"""A peer's model behind mosec, which reads --address and --port itself."""

from typing import Any

import mosec

from benchmarks.speed.peers.setup import BATCH_WAIT_MS, given_settings, load_model


class Judge(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model = load_model()

    def deserialize(self, data: bytes) -> Any:
        return self.model.prepare(data)

    def forward(self, data: Any) -> Any:
        return self.model.judge(data) if self.max_batch_size > 1 else self.model.judge([data])[0]


def main() -> None:
    settings, server = given_settings(), mosec.Server()  # type: ignore[no-untyped-call]
    server.append_worker(Judge, settings.workers, settings.batch, BATCH_WAIT_MS, route="/predict")
    server.run()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
