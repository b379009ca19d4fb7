"""Where a live γ came from: its photos, and what an operator set."""

from collections.abc import Sequence

from oodguard.calibration import Calibration
from oodguard.server.serving.recalibration import FROM_SAMPLE, FROM_UPLOADS, NO_BOUND
from oodguard.server.serving.thresholds import ROLLBACK_TO
from oodguard.server.state.revisions import Revision


def photos_behind(revision: Revision, history: Sequence[Revision]) -> Revision | None:
    """Find the recalibration whose photos `revision` rests on, or None for the bundle's own."""
    by_number = {each.number: each for each in history}
    at: Revision | None = revision
    while at and at.source not in (FROM_UPLOADS, FROM_SAMPLE):
        is_rollback = at.source.startswith(ROLLBACK_TO)
        at = by_number.get(
            int(at.source.removeprefix(ROLLBACK_TO)) if is_rollback else at.number - 1
        )
    return at


def settings_of(calibration: Calibration) -> dict[str, float | None]:
    """The fields of a recalibration that would make the same promise."""
    max_error = {"max_error": calibration.errors.max_error or NO_BOUND}
    if calibration.by_hand:
        return {"threshold": calibration.threshold, **max_error}
    rate = {"reject_rate": calibration.reject_rate, "confidence": calibration.confidence}
    return {**rate, **max_error}


def set_by_operator(live: Calibration, bundled: Calibration) -> dict[str, float | None]:
    own = settings_of(bundled)
    changed = {name: value for name, value in settings_of(live).items() if own.get(name) != value}
    if changed.keys() & {"reject_rate", "confidence"}:  # They make one promise.
        changed |= {"reject_rate": live.reject_rate, "confidence": live.confidence}
    return changed


def dropped(live: Calibration, bundled: Calibration, new: Calibration) -> dict[str, float]:
    """What an operator set on the live model, and the new model's γ does not have."""
    wanted, kept = set_by_operator(live, bundled), settings_of(new)
    lost = {name for name, value in wanted.items() if kept.get(name) != value}
    if lost & {"reject_rate", "confidence"}:
        lost |= {"reject_rate", "confidence"}
    return {name: value for name, value in wanted.items() if name in lost and value is not None}
