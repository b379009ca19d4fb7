"""The one folder from which a running server may load bundles."""

from pathlib import Path

from oodguard.bundle import Bundle
from oodguard.bundle.files import MANIFEST
from oodguard.errors import BundleError, listing
from oodguard.folders import is_clutter


def bundle_names(folder: Path) -> list[str]:
    """List the bundles directly inside. A link that leads out of the folder is not one."""
    return sorted(
        path.name
        for path in (manifest.parent for manifest in folder.glob(f"*/{MANIFEST}"))
        if path.name.isprintable()
        and not is_clutter(path.name)
        and path.resolve().is_relative_to(folder.resolve())
    )


def open_named(folder: Path, name: str) -> Bundle:
    # Looked up among the names found, so that a client's text never becomes a path.
    names = bundle_names(folder)
    if name not in names:
        raise BundleError(
            f"The models folder {folder} has no bundle named {name!r}. "
            f"It has: {listing(names) or 'none'}."
        )
    return Bundle.open(folder.absolute() / name)
