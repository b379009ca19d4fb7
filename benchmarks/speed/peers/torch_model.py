"""Form A: a timm backbone, a linear head and pytorch-ood's nearest neighbour, in PyTorch."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from pytorch_ood.detector import KNN  # type: ignore[import-untyped,unused-ignore]
from torch import Tensor
from torch.nn import functional

from benchmarks.speed.peers.setup import Verdict, verdicts


class Backbone:
    """A pretrained network and timm's evaluation transform for it."""

    def __init__(self, name: str, size: int) -> None:
        published = timm.models.get_pretrained_cfg(name)
        is_sized = published is not None and published.fixed_input_size
        sized: dict[str, Any] = {"img_size": size} if is_sized else {}
        self.network = timm.create_model(name, pretrained=True, num_classes=0, **sized).eval()
        self.network.to(memory_format=torch.channels_last)
        config = timm.data.resolve_model_data_config(self.network) | {"input_size": (3, size, size)}
        self.transform: Callable[[Image.Image], Tensor] = timm.data.create_transform(**config)

    @torch.inference_mode()
    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.network(images.contiguous(memory_format=torch.channels_last))
        return features


def nearest_neighbour(features: Tensor, labels: Tensor) -> Any:
    detector = KNN(None, k=1)
    # A pool of threads for each query would cost more than the query.
    detector.knn.set_params(n_jobs=1)
    return detector.fit_features(features, labels)


class TorchModel:
    """Serves what `torch_fit --detector knn` saved. One pass feeds the head and the detector."""

    def __init__(self, fitted: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        self.state = torch.load(fitted, weights_only=True)
        self.backbone = Backbone(self.state["backbone"], self.state["size"])
        self.detector = nearest_neighbour(self.state["features"], self.state["labels"])

    def prepare(self, photo: bytes) -> Tensor:
        return self.backbone.transform(Image.open(io.BytesIO(photo)).convert("RGB"))

    @torch.inference_mode()
    def judge(self, prepared: Sequence[Tensor]) -> list[Verdict]:
        features, state = self.backbone.features(torch.stack(list(prepared))), self.state
        logits = functional.linear(features, state["weight"], state["bias"])
        scores = self.detector.predict_features(features)
        return verdicts(logits.numpy(), scores.numpy(), state["classes"], state["threshold"])
