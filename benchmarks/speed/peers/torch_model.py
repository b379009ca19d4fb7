"""Form A: a timm backbone, a linear head and pytorch-ood's nearest neighbour, in PyTorch.

It has what a careful user would switch on: bf16 where the processor has it, channels-last,
`torch.compile`'s compiler with frozen weights, and JPEGs decoded at reduced scale.
"""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import timm
import torch
from PIL import Image
from pytorch_ood.detector import KNN  # type: ignore[import-untyped,unused-ignore]
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.peers.setup import Verdict, has_bf16, verdicts

LARGEST_BATCH = 64


class Reader:
    """timm's evaluation transform for a network, as far as uint8."""

    def __init__(self, name: str, size: int) -> None:
        config = timm.data.resolve_data_config(pretrained_cfg=_published(name))
        config["input_size"] = (3, size, size)
        self.transform = timm.data.create_transform(**config, normalize=False)
        self.resized = int(size / config["crop_pct"])

    def __call__(self, file: str | IO[bytes]) -> Tensor:
        image = Image.open(file)
        image.draft("RGB", (self.resized, self.resized))
        # `convert` would copy a photo that is RGB already.
        pixels: Tensor = self.transform(image if image.mode == "RGB" else image.convert("RGB"))
        return pixels


class Network(nn.Module):
    """A pretrained network behind its own size and normalisation."""

    def __init__(self, name: str, size: int, open_clip: str | None = None) -> None:
        super().__init__()
        published, self.size = _published(name), size
        options: dict[str, Any] = {"img_size": size} if published["fixed_input_size"] else {}
        if open_clip:
            file = {"hf_hub_id": open_clip, "hf_hub_filename": "open_clip_model.safetensors"}
            options["pretrained_cfg_overlay"] = file
        self.model = timm.create_model(name, pretrained=True, num_classes=0, **options)
        self.dtype = torch.bfloat16 if has_bf16() else torch.float32
        self.model.to(self.dtype, memory_format=torch.channels_last)
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, 255 * torch.tensor(published[statistic]).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        images = (pixels - self.mean) / self.std
        if images.shape[2] != self.size:
            images = functional.interpolate(images, (self.size, self.size), mode="bilinear")
        features: Tensor = self.model(images.to(self.dtype, memory_format=torch.channels_last))
        return features.float()


class Backbone(nn.Module):
    """Maps uint8 images to the features of one or more networks, side by side."""

    def __init__(self, networks: Sequence[Sequence[Any]]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(Network(*each) for each in networks)
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat([network(pixels) for network in self.networks], dim=1)

    def compile_into(self, file: Path, example: Tensor) -> None:
        """Compile ahead of time, so that no worker spends a minute on it at each start."""
        batch = torch.export.Dim("batch", min=1, max=LARGEST_BATCH)
        with torch.no_grad():
            program = torch.export.export(self, (example,), dynamic_shapes=({0: batch},))
            torch._inductor.aoti_compile_and_package(
                program,
                package_path=str(file),
                inductor_configs={"freezing": True, "cpp.threads": 1},
            )


def _published(name: str) -> dict[str, Any]:
    config = timm.models.get_pretrained_cfg(name)
    if config is None:
        raise SystemExit(f"timm has no model named {name}.")
    return dict(config.to_dict())


def compiled_file(fitted: Path) -> Path:
    return fitted.with_suffix(".pt2")


def nearest_neighbour(features: Tensor, labels: Tensor) -> Any:
    detector = KNN(None, k=1)
    # A pool of threads for each query would cost more than the query.
    detector.knn.set_params(n_jobs=1)
    return detector.fit_features(features, labels)


class TorchModel:
    """Serves what `torch_fit --detector knn` saved. One pass feeds the head and the detector."""

    def __init__(self, fitted: Path) -> None:
        torch.set_num_threads(1)
        self.state = torch.load(fitted, weights_only=True)
        self.read = Reader(*self.state["networks"][0][:2])
        self.backbone: Callable[[Tensor], Tensor]
        if compiled_file(fitted).exists():
            self.backbone = torch._inductor.aoti_load_package(str(compiled_file(fitted)))
        else:
            self.backbone = Backbone(self.state["networks"])
        self.detector = nearest_neighbour(self.state["features"], self.state["labels"])

    def prepare(self, photo: bytes) -> Tensor:
        return self.read(io.BytesIO(photo))

    @torch.inference_mode()
    def judge(self, prepared: Sequence[Tensor]) -> list[Verdict]:
        features, state = self.backbone(torch.stack(list(prepared))), self.state
        logits = functional.linear(features, state["weight"], state["bias"])
        scores = self.detector.predict_features(features)
        return verdicts(logits.numpy(), scores.numpy(), state["classes"], state["threshold"])
