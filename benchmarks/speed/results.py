"""What the serving benchmark measured in one case, as it is kept in JSON."""

from statistics import median

from pydantic import BaseModel

from benchmarks.speed.peers.setup import Form

OURS = "oodguard"


class ServerResult(BaseModel):
    form: Form | None = None
    settings: str = "defaults"
    start_seconds: list[float]
    rates: list[float] = []
    one_client_ms: list[float] = []
    proportional_mb: float = 0
    peak_mb: float = 0

    @property
    def capacity(self) -> float:
        return median(self.rates)


class Arrivals(BaseModel):
    """Latencies over all rounds at one rate. A server too slow for that rate has none."""

    rate: float
    milliseconds: dict[str, list[float]]


class CaseResult(BaseModel):
    processor: str
    cores: int
    seconds: float
    connections: int
    photo_bytes: list[int]
    servers: dict[str, ServerResult] = {}
    limit: list[float] = []
    arrivals: dict[Form, Arrivals] = {}
    decoding_ms: dict[str, list[float]] = {}

    def best_peer(self, form: Form) -> str:
        names = [name for name, server in self.servers.items() if server.form == form]
        return max(names, key=lambda name: self.servers[name].capacity)
