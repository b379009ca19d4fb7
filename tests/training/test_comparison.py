"""`evaluate --against` and `--examples`, on toy bundles whose score is an image's brightness."""

import json

import numpy as np
import pytest
from PIL import Image

from oodguard.errors import UsageError
from oodguard_training.evaluate import evaluate
from tests.support.console import MARKUP
from tests.support.pictures import flat
from tests.support.toy import FINITE_GRAPH, SCORES, write_toy_bundle
from tests.training.test_evaluate import run_command


def save(folder, levels):
    folder.mkdir(parents=True, exist_ok=True)
    for level in levels:
        (folder / f"{level}.png").write_bytes(flat(level))


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The old γ is just above 190, and the new one just above 150."""
    write_toy_bundle(tmp_path / "old", fitted=[flat(7)])
    write_toy_bundle(tmp_path / "new", scores=SCORES - 40, graph=FINITE_GRAPH)
    save(tmp_path / "id/red", range(101, 201, 2))
    save(tmp_path / "ood", range(182, 222, 2))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_command_shows_both_sides_of_a_change_and_the_photos(root):
    save(root / "training/red", [60])
    (root / "id/red/151.png").rename(root / f"id/red/{MARKUP}.png")
    Image.fromarray(np.eye(16, dtype=np.uint8) * 9).save(root / f"training/red/{MARKUP}.png")
    options = ["--against", "old", "--examples", "training", "--json", "out.json"]
    printed = run_command("new", "--id", "id", "--ood", "ood", *options).stdout
    comparison = json.loads((root / "out.json").read_text())["comparison"]
    figures = {row["measure"]: row for row in comparison["figures"]}
    found = {name: (row["against"], row["bundle"]) for name, row in figures.items()}
    assert found["rejected_at_gamma"] == (0.1, 0.5)
    assert found["accepted_at_gamma"] == (0.25, 0)
    assert figures["auroc"]["change"] == {"value": 0, "low": 0, "high": 0}
    differing = {each["name"]: each["change"] for each in comparison["disagreements"]}
    names = [f"red/{name}.png" for name in [MARKUP, *range(153, 191, 2)]]
    names += [f"{level}.png" for level in range(182, 192, 2)]
    assert differing == dict.fromkeys(names, "newly_rejected")

    rows = {line.split("  ")[0].strip(): line for line in printed.splitlines() if "γ  " in line}
    assert "+40.0 (+27.6 to +53.8)" in rows["id (ID)"]
    assert (rows["id (ID)"].split()[-1], rows["ood"].split()[-1]) == ("worse", "better")
    report = (root / "new-evaluation.html").read_text()
    assert "newly rejected, 6 of 20" in report
    assert "red → rejected" in report
    assert report.count('class="neighbour"') == 2 * 6 * 2
    assert MARKUP not in report


def test_photos_that_the_other_bundle_was_fitted_on_count_for_neither(root):
    save(root / "id/red", [7])
    with pytest.raises(UsageError, match=r"the other bundle, old, was fitted on.*red/7\.png"):
        evaluate("new", "id", [], against="old")
    evaluation = evaluate("new", "id", [], against="old", skip_unusable=True)
    assert {row.images for row in evaluation.comparison.figures} == {evaluation.id.images} == {50}


def test_labels_are_compared_by_name(root):
    write_toy_bundle(root / "renamed", classes=["rose", "green", "blue"])
    evaluation = evaluate("old", "id", [], against="renamed")
    accuracy = next(row for row in evaluation.comparison.figures if row.measure == "accuracy")
    assert (accuracy.against, accuracy.bundle) == (0, 1)
    assert [each.change for each in evaluation.comparison.disagreements] == ["other_label"] * 45
    assert any("renamed does not know red" in note for note in evaluation.notes)
