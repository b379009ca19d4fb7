"""The one folder from which a running server may load bundles."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from oodguard.bundle import Bundle
from oodguard.bundle.files import MANIFEST
from oodguard.errors import BundleError, listing
from oodguard.folders import is_clutter
from oodguard.server.state.swaps import Choice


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
    try:
        return Bundle.open(folder.absolute() / name)
    except BundleError:
        raise
    except Exception as error:  # whatever is wrong with it, the old model must go on
        raise BundleError(f"{name} does not load: {error!r}.") from error


def open_swapped(folder: Path, swap: Choice) -> Bundle:
    """Open the very bundle that was swapped in.

    A relative models folder moves with the working directory, so it is also tried where it was.
    """
    if swap.models_path and not folder.is_absolute():
        with suppress(BundleError):
            return open_swapped(Path(swap.models_path), replace(swap, models_path=None))
    bundle = open_named(folder, swap.folder or "")
    if bundle.digest != swap.digest:
        raise BundleError(f"{swap.folder} has changed since it was swapped in.")
    return bundle
