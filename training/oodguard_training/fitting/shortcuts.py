"""The lossy ways to make a backbone's graph faster. `trial` decides which is taken."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from oodguard.images import Pixels
from oodguard_training.export.optimize.precision import (
    convolutions_in_int8,
    integer_share,
    products_in_int8,
)
from oodguard_training.export.optimize.token_merging import merge_plans
from oodguard_training.models.extractor import FeatureExtractor, export_extractor
from oodguard_training.models.hooks import TappedNetwork

LEAST_INTEGER_SHARE = 0.5


def faster_extractors(exact: FeatureExtractor, samples: Pixels) -> Iterator[FeatureExtractor]:
    """Yield stand-ins for `exact`, the fastest first. Each is made only if asked for."""
    in_products, in_convolutions = integer_share(exact.graph)
    if in_products > LEAST_INTEGER_SHARE:
        for base in _with_merging(exact, samples):
            graph, float_graph = products_in_int8(base.graph, samples)
            shortcuts = (*base.shortcuts, "int8")
            yield replace(base, graph=graph, float_graph=float_graph, shortcuts=shortcuts)
    elif in_convolutions > LEAST_INTEGER_SHARE:
        graph = convolutions_in_int8(exact.graph, samples)
        yield replace(exact, graph=graph, float_graph=exact.graph, shortcuts=("int8",))


def _with_merging(exact: FeatureExtractor, samples: Pixels) -> Iterator[FeatureExtractor]:
    """With each plan of token merging that suits the network, and lastly with none."""
    if network := exact.network:
        for plan in merge_plans(network.model):
            # Merging rewires the modules, so they are copied; the weights can be shared.
            shared = {id(weight): weight for weight in network.model.parameters()}
            model, rule = copy.deepcopy(network.model, shared), network.normalise.rule
            merged = export_extractor(
                TappedNetwork(model, rule, network.layers, network.last, network.taps, plan),
                exact.spec,
                samples,
                is_classifier=False,
                model_recipe=exact.model_recipe,
            )
            yield replace(merged, shortcuts=(f"{sum(plan)} tokens merged",))
    yield exact
