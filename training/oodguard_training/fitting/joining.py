"""A judge joined to its trunk in ONNX: the graphs that ship."""

import numpy as np
import onnx
from torch import Tensor

from oodguard.bundle import files
from oodguard.images import Pixels
from oodguard.runtime.engine import Floats
from oodguard_training.export import EXACT, HALVED, check_graph, checking_batch
from oodguard_training.fitting.guard import Judge
from oodguard_training.graphs.editing import chain, cpu_session, store_in_half
from oodguard_training.graphs.tracing import trace
from oodguard_training.networks.extraction import Extractor
from oodguard_training.networks.trunk import FEATURES

JUDGE_PREFIX = "judge/"
SAMPLES, ROWS_AT_ONCE = 16, 256


class Joined:
    """`files` are the graphs, checked against torch. The judge is in single precision in each."""

    def __init__(
        self,
        extract: Extractor,
        half_trunk: onnx.ModelProto | None,
        judge: Judge,
        samples: Pixels,
        *,
        half: bool,
    ) -> None:
        samples = checking_batch(samples)
        trunk, rows = extract.trunk, extract([samples])
        tail = trace(judge, rows[:2].clone(), FEATURES, ("logits", "score", "embedding"))
        if half:
            store_in_half(tail)
        expected = [output.numpy() for output in judge(rows)]
        whole, tolerance = chain(trunk.graph, tail, JUDGE_PREFIX), HALVED if half else EXACT
        self.files = {files.MODEL: check_graph(whole, trunk.spec, samples, expected, tolerance)}
        if half_trunk:
            self.files[files.CUDA_HALF] = chain(half_trunk, tail, JUDGE_PREFIX).SerializeToString()
        self._tail = cpu_session(tail)

    def score(self, rows: Tensor) -> tuple[Floats, Floats]:
        """Run the shipped graph's own nodes from the trunk's rows on, for logits and scores."""
        parts = [
            self._tail.run(["logits", "score"], {FEATURES: part.numpy()})
            for part in rows.split(ROWS_AT_ONCE)
        ]
        logits, scores = map(np.concatenate, zip(*parts, strict=True))
        return logits, scores
