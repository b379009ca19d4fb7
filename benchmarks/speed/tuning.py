"""Starting a peer with the best settings that a short search finds."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.speed import inputs
from benchmarks.speed.cases import Case
from benchmarks.speed.client import LOOPBACK, closed_loop
from benchmarks.speed.figures import note, number
from benchmarks.speed.peers.setup import (
    READY_SUFFIX,
    SETUP_VARIABLE,
    TIMEOUT_SECONDS,
    Form,
    Settings,
)
from benchmarks.speed.processes import Server, python_module, run_timed
from oodguard.runtime.machine import usable_cores
from oodguard_training.fitting.config import PRESETS, PresetName

FRAMEWORKS = ("mosec", "LitServe")
# A small bank is quick to fit and quick to search, which favours the peer.
BANK_PHOTOS = 200
# Below this many requests a second, the transport between processes is no part of the cost.
FAST_QUEUE_RATE = 50


@dataclass(frozen=True)
class Peer:
    framework: str
    form: Form
    model: Path

    @property
    def name(self) -> str:
        return f"{self.framework} {self.form}"

    def start(self, settings: Settings, first_request: bytes) -> Server:
        def command(port: int, _: Path) -> Sequence[object]:
            if self.framework == "LitServe":
                return (*python_module("peers.on_litserve"), f"--port={port}")
            place = (f"--address={LOOPBACK}", f"--port={port}")
            options = (f"--timeout={1000 * TIMEOUT_SECONDS}", "--log-level=warning")
            return (*python_module("peers.on_mosec"), *place, *options)

        def all_workers_ready(folder: Path) -> bool:
            return len(list(folder.glob(f"*{READY_SUFFIX}"))) >= settings.workers

        setup = {"form": self.form, "model": str(self.model), "settings": asdict(settings)}
        variables = {
            SETUP_VARIABLE: json.dumps(setup),
            "OMP_NUM_THREADS": str(settings.threads),
            "OPENBLAS_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        return Server(command, first_request, variables, all_workers_ready)


def torch_fit_command(preset: PresetName, detector: str) -> tuple[str, ...]:
    backbone = (f"--backbone={PRESETS[preset].backbone}", f"--size={PRESETS[preset].size}")
    return (*python_module("peers.torch_fit"), *backbone, f"--detector={detector}")


def fitted_torch_model(data: Path, work: Path, preset: PresetName) -> Path:
    """Form A's head and detector, fitted now unless `work` has them."""
    file = work / "peers" / f"{PRESETS[preset].backbone}-{PRESETS[preset].size}.pt"
    if not file.exists():
        note(f"Fitting form A for {preset}")
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            paths = inputs.sample(data / inputs.CLOTHING, BANK_PHOTOS)
            photos = inputs.link_into(Path(scratch), paths)
            run_timed(*torch_fit_command(preset, "knn"), photos, file)
    return file


def start_tuned(
    peer: Peer, case: Case, requests: Sequence[bytes], work: Path, seconds: float
) -> tuple[Server, Settings]:
    """Start the peer at the settings that `work` remembers, or else search for them."""
    file, key = work / "settings.json", f"{case.name}, {peer.name}, {usable_cores()} cores"
    remembered = json.loads(file.read_text()) if file.exists() else {}
    if key in remembered:
        settings = Settings(**remembered[key]["best"])
        return peer.start(settings, requests[0]), settings
    server, settings, rates = _search(peer, case, requests, seconds)
    tried = {str(candidate): rate for candidate, rate in rates.items()}
    remembered[key] = {"best": asdict(settings), "tried": tried}
    file.write_text(json.dumps(remembered, indent=2, ensure_ascii=False))
    return server, settings


def _search(
    peer: Peer, case: Case, requests: Sequence[bytes], seconds: float
) -> tuple[Server, Settings, dict[Settings, float]]:
    """The winner is left running, which saves starting it again."""
    cores = usable_cores()
    servers: dict[Settings, Server] = {}
    rates: dict[Settings, float] = {}

    def best() -> Settings:
        return max(rates, key=rates.__getitem__)

    def attempt(settings: Settings) -> None:
        servers[settings] = peer.start(settings, requests[0])
        with servers[settings].awake() as port:
            closed_loop(port, requests, settings.workers * settings.batch, seconds / 4)
            run = closed_loop(port, requests, case.connections, seconds)
        rates[settings] = run.with_verdicts().rate
        note(f"  {peer.name}, {settings}: {number(run.rate)} a second")
        for loser in servers.keys() - {best()}:
            servers.pop(loser).close()

    try:
        attempt(Settings(workers=cores, threads=1, batch=1))
        attempt(Settings(workers=cores, threads=1, batch=case.batch))
        if cores > 1:
            attempt(Settings(workers=1, threads=cores, batch=cores * case.batch))
        if peer.framework == "LitServe" and rates[best()] > FAST_QUEUE_RATE:
            attempt(replace(best(), fast_queue=True))
    except BaseException:
        for server in servers.values():
            server.close()
        raise
    return servers[best()], best(), rates
