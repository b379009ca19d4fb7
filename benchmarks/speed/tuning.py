"""Starting a peer with the best settings that a short search finds."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import closing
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
    processor,
)
from benchmarks.speed.processes import Server, python_module, run_timed
from oodguard.runtime.machine import usable_cores
from oodguard_training.fitting.config import PRESETS, PresetName

FRAMEWORKS = ("mosec", "LitServe")
# A small bank is quick to fit and quick to search, which favours the peer.
BANK_PHOTOS = 200
# Below this many requests a second, the transport between processes is no part of the cost.
FAST_QUEUE_RATE = 50
SEARCH_SECONDS = 2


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
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        return Server(command, first_request, variables, all_workers_ready)


def torch_fit_command(preset: PresetName, detector: str) -> tuple[str, ...]:
    name, size = PRESETS[preset].backbone, PRESETS[preset].size
    networks: list[tuple[object, ...]] = [(name, size)]
    if preset == "max":
        from oodguard_training.models.ensemble import ENSEMBLES  # torch is slow to import

        networks = [(m.name, round(size * m.scale), m.open_clip) for m in ENSEMBLES[name]]
    options = (f"--networks={json.dumps(networks)}", f"--detector={detector}")
    return (*python_module("peers.torch_fit"), *options)


def fitted_torch_model(data: Path, work: Path, preset: PresetName) -> Path:
    """Form A's head, detector and compiled backbone, made now unless `work` has them."""
    file = work / "peers" / f"{preset}-{'-'.join(processor()[1])}.pt"
    if not file.exists():
        note(f"Fitting and compiling form A for {preset}")
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            count = BANK_PHOTOS // 4 if preset == "max" else BANK_PHOTOS
            photos = inputs.link_into(Path(scratch), inputs.sample(data / inputs.CLOTHING, count))
            command = (*torch_fit_command(preset, "knn"), "--compile", photos, file)
            fit = run_timed(*command, HF_HUB_OFFLINE="1")  # Our own fit downloaded the backbone.
        note(f"  Milliseconds an image: {fit.output.strip()}")
    return file


def tuned(peer: Peer, case: Case, requests: Sequence[bytes], work: Path) -> Settings:
    """The settings that `work` remembers, or else the best that a search finds."""
    file, key = work / "settings.json", f"{case.name}, {peer.name}, {usable_cores()} cores"
    remembered = json.loads(file.read_text()) if file.exists() else {}
    if key not in remembered:
        best, rates = _search(peer, case, requests)
        tried = {str(candidate): rate for candidate, rate in rates.items()}
        remembered[key] = {"best": asdict(best), "tried": tried}
        file.write_text(json.dumps(remembered, indent=2, ensure_ascii=False))
    return Settings(**remembered[key]["best"])


def _search(
    peer: Peer, case: Case, requests: Sequence[bytes]
) -> tuple[Settings, dict[Settings, float]]:
    rates: dict[Settings, float] = {}

    def best() -> Settings:
        return max(rates, key=rates.__getitem__)

    def attempt(settings: Settings) -> None:
        with closing(peer.start(settings, requests[0])) as server, server.awake() as port:
            closed_loop(port, requests, settings.workers * settings.batch, SEARCH_SECONDS / 4)
            run = closed_loop(port, requests, case.connections, SEARCH_SECONDS).with_verdicts()
        rates[settings] = run.rate
        note(f"  {peer.name}, {settings}: {number(rates[settings])} a second")

    for batch in (1, case.batch):
        attempt(Settings(workers=usable_cores(), batch=batch))
    if peer.framework == "LitServe" and rates[best()] > FAST_QUEUE_RATE:
        attempt(replace(best(), fast_queue=True))
    return best(), rates
