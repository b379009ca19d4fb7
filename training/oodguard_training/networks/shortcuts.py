"""The lossy ways to make a backbone's trunk faster. `fitting.trial` decides which is taken."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from oodguard.images import Pixels
from oodguard_training.graphs.precision import (
    convolutions_in_int8,
    integer_share,
    products_in_int8,
)
from oodguard_training.networks.merging import is_plain_transformer, merge_plans
from oodguard_training.networks.tapped import TappedNetwork, torch_trunk
from oodguard_training.networks.trunk import Trunk

FEWEST_PATCHES = 64
LEAST_INTEGER_SHARE = 0.5


def faster_trunks(exact: Trunk, samples: Pixels) -> Iterator[Trunk]:
    """Yield trunks that stand in for `exact`, the fastest first. Each is made only if asked for."""
    assert exact.network is not None
    model: Any = exact.network.model
    merges = is_plain_transformer(model) and model.patch_embed.num_patches >= FEWEST_PATCHES
    in_products, in_convolutions = integer_share(exact.graph)
    if in_products > LEAST_INTEGER_SHARE:
        for plan in [*(merge_plans(model) if merges else []), None]:
            base = _with_merging(exact, plan, samples) if plan else exact
            graph, twin = products_in_int8(base.graph, samples)
            yield replace(base, graph=graph, twin=twin, shortcuts=(*base.shortcuts, "int8"))
    elif in_convolutions > LEAST_INTEGER_SHARE:
        graph = convolutions_in_int8(exact.graph, samples)
        yield replace(exact, graph=graph, twin=exact.graph, shortcuts=("int8",))


def _with_merging(exact: Trunk, plan: list[int], samples: Pixels) -> Trunk:
    assert exact.network is not None
    assert exact.recipe is not None
    model, rule = copy.deepcopy(exact.network.model), exact.network.normalise.rule
    arguments: dict[str, Any] = {**exact.network.arguments(), "merging": plan}
    network = TappedNetwork(model, rule, **arguments)
    trunk = torch_trunk(
        network, exact.spec, samples, is_classifier=False, model_recipe=exact.recipe["model"]
    )
    return replace(trunk, shortcuts=(f"{sum(plan)} tokens merged",))
