"""A scoring head joined to its feature extractor in ONNX: the graphs that ship."""

from collections.abc import Sequence

import numpy as np
import onnx

from oodguard.bundle import files
from oodguard.images import Pixels
from oodguard_training.bundling.draft import Graphs, Outputs
from oodguard_training.data.photos import Photo
from oodguard_training.export.editing import chain, cpu_session, store_in_half
from oodguard_training.export.guard import (
    EXACT,
    HALVED,
    OUTPUTS,
    as_outputs,
    check_graph,
    checking_batch,
)
from oodguard_training.export.tracing import trace_plain
from oodguard_training.fitting.extraction import FeatureRunner
from oodguard_training.guards.scoring_head import ScoringHead
from oodguard_training.models.extractor import FEATURES

ROWS_AT_ONCE = 256


def join(
    runner: FeatureRunner,
    half_extractor: onnx.ModelProto | None,
    head: ScoringHead,
    samples: Pixels,
    *,
    half: bool,
) -> Graphs:
    """The graphs, checked against torch. The scoring head is in single precision in each."""
    samples = checking_batch(samples)
    extractor, rows = runner.extractor, runner([samples])
    tail = trace_plain(head, {FEATURES: rows[:2].clone()}, OUTPUTS)
    if half:
        store_in_half(tail)
    whole, tolerance = chain(extractor.graph, tail, OUTPUTS), HALVED if half else EXACT
    graphs = {
        files.MODEL: check_graph(whole, extractor.spec, samples, as_outputs(head(rows)), tolerance)
    }
    if half_extractor:
        graphs[files.CUDA_HALF] = chain(half_extractor, tail, OUTPUTS).SerializeToString()
    session = cpu_session(tail)

    def score(photos: Sequence[Photo], description: str) -> Outputs:
        """Run the shipped graph's own nodes from the features on, which are often cached."""
        batches = runner.photos(photos, description).split(ROWS_AT_ONCE)
        parts = [session.run(OUTPUTS, {FEATURES: batch.numpy()}) for batch in batches]
        return dict(zip(OUTPUTS, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    return Graphs(graphs, score)
