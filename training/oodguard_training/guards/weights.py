"""A torch guard into a bundle's weights file, and back out for work that needs gradients."""

from collections.abc import Mapping
from pkgutil import resolve_name

import torch
from safetensors.torch import load, save
from torch import Tensor

from oodguard.bundle import Bundle
from oodguard.bundle.files import CERTIFIED, WEIGHTS
from oodguard.errors import BundleError, UsageError
from oodguard_training.guards.base import TorchGuard
from oodguard_training.guards.hardened import CertifiedScore, HardenedGuard
from oodguard_training.guards.taught import TaughtHead

# A manifest picks from this table, so a bundle can never name code to run.
BUILDERS = {
    "trained": "oodguard_training.guards.trained:build_guard",
    "features": "oodguard_training.guards.features:build_guard",
}
# The keys of bundle format 1, where they differ from the modules' own. The first match counts.
STORED_PREFIXES = {
    "scoring_head.class_offsets.offsets": "judge.levels.levels",
    "scoring_head.new_class_offsets.offsets": "judge.allowances.allowances",
    "scoring_head.new_class_offsets.": "judge.allowances.",
    "scoring_head.detector.members.process.mean_weights": "judge.detector.members.process.claims",
    "scoring_head.detector.members.process.decay": "judge.detector.members.process.sharpness",
    "scoring_head.": "judge.",
} | {
    f"{guard}network.normalise.{own}": f"{guard}network.{stored}"
    for guard in ("", "classifier.", "sentinel.")
    for own, stored in (("mean", "mean"), ("std", "deviation"))
}


def weights_file(tensors: Mapping[str, Tensor], *, half: bool) -> bytes:
    def stored(tensor: Tensor) -> Tensor:
        halved = half and tensor.is_floating_point() and tensor.ndim > 1
        fits = halved and bool((tensor.abs() < torch.finfo(torch.float16).max).all())
        return (tensor.half() if fits else tensor).contiguous().clone()

    return save({key: stored(value) for key, value in _renamed(tensors, STORED_PREFIXES).items()})


def read_weights(bundle: Bundle) -> dict[str, Tensor]:
    own_prefixes = {stored: own for own, stored in STORED_PREFIXES.items()}
    return _renamed(load(bundle.read(WEIGHTS)), own_prefixes)


def restore_guard(bundle: Bundle) -> TorchGuard:
    """Rebuild the guard on the CPU, frozen and in eval mode."""
    architecture = bundle.manifest.architecture
    if architecture is None or not bundle.has(WEIGHTS):
        raise UsageError(
            f"The bundle {bundle.manifest.name} holds serving files only: with no {WEIGHTS}, "
            "its network cannot be rebuilt in torch."
        )
    if architecture.builder not in BUILDERS:
        raise BundleError(f"The network {architecture.builder!r} is unknown: upgrade oodguard.")
    guard: TorchGuard = resolve_name(BUILDERS[architecture.builder])(**architecture.arguments)
    guard.load_state_dict(read_weights(bundle))
    if bundle.calibration.taught:
        guard.taught = TaughtHead(bundle.calibration.taught)
    if CERTIFIED in bundle.manifest.checksums:
        guard = HardenedGuard(guard, CertifiedScore.of_bundle(bundle))
    return guard.eval().requires_grad_(False)


def _renamed(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    def rename(key: str) -> str:
        old = next((prefix for prefix in prefixes if key.startswith(prefix)), None)
        return key if old is None else prefixes[old] + key.removeprefix(old)

    return {rename(key): tensor for key, tensor in tensors.items()}
