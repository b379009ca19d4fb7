"""The whole job, on a guard whose score is an image's brightness, so every figure is known."""

import io
import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from rich.console import Console
from typer.testing import CliRunner

from oodguard.bundle.files import MODEL, WEIGHTS
from oodguard.calibration import Calibration
from oodguard.errors import UsageError
from oodguard.images import InputSpec, pixel_digest
from oodguard_training import metrics
from oodguard_training.bundling.draft import Draft
from oodguard_training.bundling.run import write_checked
from oodguard_training.commands.evaluate import evaluate as command
from oodguard_training.evaluate import Effort, EvalConfig, evaluate, target
from oodguard_training.evaluate.results import Condition
from oodguard_training.evaluate.sets import name_folders
from oodguard_training.evaluate.tables import print_evaluation
from oodguard_training.export.guard import export_guard
from oodguard_training.guards.weights import BUILDERS, weights_file
from oodguard_training.options import JobConfig

SIDE = 32
HOSTILE = "<img src=x onerror=a>[bold]$_$"
CLASSES = ["red", HOSTILE]
FITTED_LEVEL = 33
QUICK = Effort(steps=4, queries=3)


class Brightness(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.tensor(255.0))

    def forward(self, images):
        channels = (images * self.levels).mean(dim=(2, 3))
        return channels[:, :2], channels.mean(dim=1)


def flat(level, tint=0):
    """An image whose score is `level`: redder with a positive tint, greener with a negative."""
    return np.full((SIDE, SIDE, 3), (level + tint, level - tint, level), np.uint8)


def save(folder, levels, tint=0):
    folder.mkdir(parents=True, exist_ok=True)
    for level in levels:
        Image.fromarray(flat(level, tint)).save(folder / f"{level}.png")
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """γ is just above 100, and the ID scores 52, 54, ... 130 put the 5% threshold above 126."""
    root = tmp_path_factory.mktemp("evaluate")
    spec, samples = InputSpec(height=SIDE, width=SIDE), np.stack([flat(n) for n in range(82, 101)])
    files = {
        MODEL: export_guard(Brightness(), spec, samples, half=False),
        WEIGHTS: weights_file(Brightness().state_dict(), half=False),
    }
    architecture, fitted = (
        {"builder": "brightness", "arguments": {}},
        {pixel_digest(flat(FITTED_LEVEL))},
    )
    draft = Draft(files, CLASSES, spec, "brightness", architecture, {}, fitted, samples)
    calibration = Calibration.at_rate(range(82, 101), 0.05)
    write_checked(draft, calibration, [10, 9], None, root / "bundle", JobConfig(force=True))
    shutil.copytree(root / "bundle", root / "serving", ignore=shutil.ignore_patterns(WEIGHTS))
    save(root / "id" / "red", range(52, 60, 2), tint=-5)
    save(root / "id" / "red", range(60, 92, 2), tint=5)
    save(root / "id" / HOSTILE, range(92, 132, 2), tint=-5)
    save(root / "near", [95, 101, 107, 121, 127, 131, 133, 135, 141, 151])
    save(root / "far" / "test", [201, 221])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BUILDERS, "brightness", f"{__name__}:Brightness")
        patch.setattr(metrics, "RESAMPLES", 20)
        yield root


@pytest.fixture(scope="module")
def everything(root):
    return evaluate(
        root / "bundle", root / "id", [root / "near", root / "far/test"], ["all"], QUICK
    )


def near(root, families=(), effort=QUICK, bundle="bundle", **options):
    return evaluate(root / bundle, root / "id", [root / "near"], families, effort, **options)


def run_command(*arguments):
    app = typer.Typer()
    app.command(cls=command.command_class)(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_id_figures(everything):
    inside = everything.id
    assert (everything.gamma, everything.threshold_at_5) == pytest.approx((100, 126))
    assert (inside.rejected_at_5.value, inside.rejected_at_gamma.value) == (2 / 40, 15 / 40)
    assert inside.accuracy.value == 36 / 40
    assert (inside.end_to_end_at_5.value, inside.end_to_end_at_gamma.value) == (34 / 40, 21 / 40)
    by_class = {
        one.name: (one.accuracy.value, one.rejected_at_gamma.value) for one in inside.classes
    }
    assert by_class == {"red": (0.8, 0), HOSTILE: (1, 0.75)}
    assert inside.wrong_among_accepted.value == 4 / 25
    assert inside.risk_coverage[-1] == (25 / 40, 4 / 25)
    [note] = everything.notes
    assert "37.5% of these ID images, which is outside the promised 0.1% to 17.6%" in note


@pytest.mark.parametrize(
    ("family", "radius", "at_5", "at_gamma"),
    [
        ("natural", None, 0.4, 0.1),
        ("linf", 8, 0.7, 0.3),
        ("strong", 2, 0.5, 0.2),
        ("strong", 8, 0.7, 0.3),
    ],
)
def test_an_attack_moves_each_score_by_its_radius(everything, family, radius, at_5, at_gamma):
    figures = everything.figures(family, "near", radius)
    assert (figures.accepted_at_5.value, figures.accepted_at_gamma.value) == (at_5, at_gamma)
    assert everything.figures(family, "far", radius).accepted_at_5.value == 0
    assert everything.figures(family, radius=radius).accepted_at_5.value == at_5 / 2


def test_forced_rejections(everything):
    rates = [
        (one.condition.radius, one.rejected_at_5.value, one.rejected_at_gamma.value)
        for one in everything.forced_rejections
    ]
    assert rates == [(2, 3 / 40, 16 / 40), (8, 6 / 40, 19 / 40)]


def test_families_build_on_each_other_image_by_image(everything):
    scores = {str(key): one.scores for key, one in everything.evidence.outside["near"].items()}
    assert (scores["corruption"] < scores["natural"] - 8).all()
    assert (
        scores["strong 8/255"] <= np.minimum(scores["linf 8/255"], scores["strong 2/255"])
    ).all()
    np.testing.assert_allclose(scores["compositional 8/255"], scores["corruption"] - 8, atol=0.5)


def test_stopping_early_changes_no_rate_and_is_flagged(root):
    lazy = near(root, ["strong"], EvalConfig(steps=4, queries=3, radii=(4,)), batch_size=3)
    full = near(root, ["strong"], EvalConfig(steps=4, queries=3, radii=(4,), exhaustive=True))
    for rate in ("accepted_at_5", "accepted_at_gamma"):
        assert (
            getattr(lazy.figures("strong"), rate).value
            == getattr(full.figures("strong"), rate).value
        )
    assert lazy.figures("strong").auroc.value > full.figures("strong").auroc.value
    assert lazy.ood[-1].areas_are_upper_bounds
    assert not full.ood[-1].areas_are_upper_bounds


def test_strong_comes_with_any_robustness_figure_at_the_same_radius(root):
    effort = EvalConfig(attack_limit=2, steps=2, queries=1, radii=(1,))
    conditions = {str(row.condition) for row in near(root, ["linf"], effort).ood}
    assert conditions == {"natural", "linf 8/255", "strong 1/255", "strong 8/255"}
    assert "no evidence of robustness" in near(root, ["linf"], effort, add_strong=False).notes[0]


def test_limits_draw_a_seeded_sample(root):
    def sample(seed):
        found = near(root, ["corruption"], EvalConfig(8, 3, seed=seed), add_strong=False)
        assert [row.images for row in found.ood if row.ood_set] == [8, 3]
        assert "fewer than 20" in found.notes[0]
        return found

    assert sample(0).to_json() == sample(0).to_json()
    assert sample(0).ood != sample(1).ood


def test_a_bundle_without_weights_runs_what_needs_no_gradients(root):
    found = near(
        root, ["corruption"], EvalConfig(queries=40, radii=(8,), attack_limit=10), "serving"
    )
    assert found.strong_members == ("square",)
    assert "gradient-free attack alone" in found.notes[0]
    assert 0.4 < found.figures("strong").accepted_at_5.value <= 0.7
    with pytest.raises(UsageError, match=r"linf: that takes gradients.*weights\.safetensors"):
        near(root, ["linf"], bundle="serving")


def test_a_twin_that_hides_its_gradient_or_disagrees_is_reported(root, monkeypatch):
    class Stepped(Brightness):
        def forward(self, images):
            return super().forward(images.round())

    monkeypatch.setattr(target, "restore_guard", lambda bundle: Stepped())
    flat_note, gap_note, _ = near(
        root, ["strong"], EvalConfig(attack_limit=1, steps=1, queries=1)
    ).notes
    assert "no gradient on 40 of 40" in flat_note
    assert "differ by up to" in gap_note


def test_id_photos_need_no_classes(root, tmp_path):
    found = evaluate(root / "bundle", save(tmp_path, range(50, 70)), {"mine": root / "near"})
    assert found.id.accuracy is None
    assert found.figures("natural", "mine").auroc.value == 1


def test_unusable_photos_are_named_and_left_out_only_on_request(root, tmp_path):
    save(tmp_path / "red", [FITTED_LEVEL, 60])
    (tmp_path / "red" / "broken.jpg").write_bytes(b"")
    with pytest.raises(UsageError, match=r"read: red/broken\.jpg.*fitted on.*red/33\.png"):
        evaluate(root / "bundle", tmp_path, [root / "near"])
    found = evaluate(root / "bundle", tmp_path, [root / "near"], skip_unusable=True)
    assert found.id.images == 1
    assert "red/broken.jpg" in found.notes[0]


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["red", "blue"], "does not know: blue"),
        (["test/red"], "one split's folder"),
        (["red", "."], "outside its class folders: 60.png"),
        ([], "no images"),
    ],
)
def test_a_wrong_id_folder_is_refused(root, tmp_path, folders, cause):
    for folder in folders:
        save(tmp_path / folder, [60])
    with pytest.raises(UsageError, match=cause):
        evaluate(root / "bundle", tmp_path, [root / "near"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--family", "linf", "pgd"], "no family 'pgd'"),
        (["--ood", "id/red"], "overlaps the ID folder"),
        (["near"], "only once"),
        (["--ood", "missing"], "missing is not a folder"),
        (["--apart", "far"], "No OOD set is called far"),
        (["--apart", "near"], "left in the mean"),
        (["--radii", "0.03"], "whole 1/255 levels"),
        (["--radii", "0"], "from 1 to 255"),
        (["--limit", "0"], "limit must be at least 1"),
        (["--batch-size", "-1"], "batch_size must be at least 1"),
        (["--json", "missing/out.json"], "cannot be written"),
    ],
)
def test_bad_options_are_refused(root, monkeypatch, arguments, cause):
    monkeypatch.chdir(root)
    with pytest.raises(UsageError, match=cause):
        run_command("bundle", "--id", "id", "--ood", "near", *arguments)


def test_a_narrow_terminal_shows_the_same_intervals_unbroken(everything):
    def intervals(width):
        console = Console(file=io.StringIO(), width=width)
        print_evaluation(everything, console)
        return sorted(re.findall(r"\([\d.]+-[\d.]+\)", console.file.getvalue()))

    assert len(intervals(200)) == 2 * 5 + 1 + 4 * len(everything.ood)
    assert intervals(80) == intervals(200)


def test_sets_get_short_distinct_names(tmp_path):
    folders = ["mnist/test", "places/data/images/val", "a/cats", "b/cats"]
    names = name_folders([tmp_path / folder for folder in folders])
    assert list(names) == ["mnist", "places", "a/cats", "b/cats"]


def test_natural_keeps_no_pixels(root, tmp_path):
    def peak(count):
        folder = save(tmp_path / str(count), [200])
        for index in range(count):
            shutil.copy(folder / "200.png", folder / f"copy{index}.png")
        tracemalloc.start()
        try:
            found = evaluate(root / "bundle", root / "id", [folder])
            assert len(found.evidence.outside[str(count)][Condition("natural")].scores) == count + 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(450) - peak(50) < 400 * flat(0).nbytes


def test_the_command_takes_both_spellings_and_shows_names_as_text(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = save(tmp_path / HOSTILE, [200])
    common = [root / "bundle", "--id", root / "id", "--apart", HOSTILE, "--attack-limit", 2]
    common += ["--steps", 1, "--queries", 1, "--radii", 8]
    listed = ["--ood", root / "near", odd, "--family", "strong", "linf"]
    repeated = ["--ood", root / "near", "--ood", odd, "--family", "strong", "--family", "linf"]

    printed = run_command(*common, *listed, "--json", "listed.json").stdout
    run_command(*common, *repeated, "--json", "repeated.json")

    written = (tmp_path / "listed.json").read_text()
    assert written == (tmp_path / "repeated.json").read_text()
    assert str(root) not in written
    figures = json.loads(written)
    assert figures["sets_in_mean"] == ["near"]
    assert figures["effort"]["attack_limit"] == 2
    assert figures["ood"][0]["figures"]["accepted_at_5"]["value"] == 0.4
    assert all(text in printed for text in (HOSTILE, "linf 8/255", "strong 8/255", "40.0 ("))
    page = (tmp_path / "bundle-evaluation.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page
    assert "&lt;img src=x onerror=a&gt;[bold]$_$" in page
    assert page.count('class="plot" src="data:image/png') == 3
