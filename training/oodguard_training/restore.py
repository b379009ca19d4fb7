"""A bundle back to its torch guard, for work that needs gradients or features."""

from pkgutil import resolve_name

from safetensors.torch import load
from torch import nn

from oodguard.bundle import Bundle
from oodguard.bundle.files import WEIGHTS
from oodguard.errors import BundleError, UsageError

# A manifest picks from this table, so a bundle can never name code to run.
BUILDERS = {
    "trained": "oodguard_training.architectures.guards:build_guard",
    "features": "oodguard_training.fitting.guard:build",
}


def restore_guard(bundle: Bundle) -> nn.Module:
    """Rebuild the guard on the CPU, frozen and in eval mode."""
    architecture = bundle.manifest.architecture
    if architecture is None or not bundle.has(WEIGHTS):
        raise UsageError(
            f"The bundle {bundle.manifest.name} holds serving files only: with no {WEIGHTS}, "
            "its network cannot be rebuilt in torch."
        )
    if architecture.builder not in BUILDERS:
        raise BundleError(f"The network {architecture.builder!r} is unknown: upgrade oodguard.")
    guard: nn.Module = resolve_name(BUILDERS[architecture.builder])(**architecture.arguments)
    guard.load_state_dict(load(bundle.read(WEIGHTS)))
    return guard.eval().requires_grad_(False)
