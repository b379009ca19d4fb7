"""The taught score and its guarantee, and `oodguard teach` on a bundle."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.kernel_ridge import KernelRidge

from oodguard import Guard
from oodguard.calibration import Calibration
from oodguard.calibration.error_bound import ANSWER, ErrorBound
from oodguard.calibration.outliers import ReferenceOutliers
from oodguard.calibration.packed import Packed
from oodguard.calibration.taught import Taught
from oodguard.calibration.taught_score import TaughtScore
from oodguard.errors import CannotTeachError, InvalidValueError, KnownClassError, TooLargeError
from oodguard.teaching.offline import teach_bundle
from oodguard.teaching.teacher import Example, Teacher
from tests.support.processes import oodguard
from tests.support.teachable import (
    embeddings,
    familiar,
    outputs,
    pixels,
    write_folder,
    write_teachable_bundle,
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_teachable_bundle(tmp_path_factory.mktemp("teachable") / "toy")


def test_the_likeness_is_kernel_ridge_regression():
    (examples, _), (fresh, scores) = outputs(pixels("sock", 5, 1)), outputs(familiar(9, 2))
    bank = embeddings(familiar(30, 0), fresh)[0]
    score, left_out = TaughtScore.fit(bank, examples, scores)
    rows, targets = score.centred(np.concatenate([examples, bank.points])), np.arange(95) < 5

    def reference(kept, queries):
        return (
            KernelRidge(0.1, kernel="rbf", gamma=1)
            .fit(rows[kept], targets[kept] * 1.0)
            .predict(queries)
        )

    held_out = [reference(np.arange(95) != at, rows[[at]])[0] for at in range(95)]
    spread = np.std(held_out[5:])
    assert left_out == pytest.approx(held_out / spread, rel=0.1, abs=0.3)
    expected = reference(slice(None), score.centred(fresh)) / spread
    assert score.outputs(fresh)[:, 0] == pytest.approx(expected, abs=0.3)
    one_by_one = [score.of_one(*each)[0] for each in zip(fresh, scores, strict=True)]
    assert one_by_one == pytest.approx(score.paired(fresh, scores)[1], abs=1e-2)


@pytest.mark.parametrize(("count", "rate", "blocks"), [(19, 0.05, 1), (39, 0.05, 2), (99, 0.1, 10)])
def test_two_scores_share_the_reject_rate_exactly(count, rate, blocks):
    """For independent normal scores, the true rate of each calibration is known."""
    generator, rates = np.random.default_rng(0), []
    for _ in range(1500):
        pairs = np.array([np.sort(generator.normal(size=count)), generator.normal(size=count)])
        taught = Taught((), Packed.of(b""), pairs, pairs[:, :0], {})
        # Set at another rate first: a change of rate must share it out afresh.
        made = Calibration.at_rate(pairs[0], 0.3).with_taught(taught).with_rate(rate)
        limits = made.threshold, made.threshold - made.taught.offset
        rates.append(1 - stats.norm.cdf(limits).prod())
    assert stats.kstest(rates, stats.beta(blocks, count + 1 - blocks).cdf).pvalue > 0.01


def examples_of(images):
    rows = enumerate(zip(*outputs(images), strict=True))
    return [Example(str(at), str(at), point, score, "red") for at, (point, score) in rows]


def test_calibration_photos_that_are_in_the_bank_are_scored_without_their_fold():
    points, scores = outputs(images := familiar(20, 0))
    order, folds = scores.argsort(), np.arange(60) % 3
    bank, held_out = embeddings(images, points[order])
    bank, held_out = replace(bank, folds=folds), replace(held_out, folds=folds[order])
    teacher = Teacher(Calibration.at_rate(scores, 0.1), bank, held_out, ReferenceOutliers({}), {})
    taught = teacher.teach(examples_of(socks := pixels("sock", 5, 1))).calibration.taught
    rest = embeddings(images[folds != 0][:39], points)[0]
    rest = replace(rest, points=points[folds != 0], labels=bank.labels[folds != 0])
    expected = TaughtScore.fit(rest, outputs(socks)[0], scores)[0].paired(points, scores)[1]
    own = folds[order] == 0
    assert taught.photos[1, own] == pytest.approx(expected[order][own], abs=0.3)


def test_the_bound_on_errors_counts_the_answers_that_lessons_leave():
    points, scores = outputs(familiar(70, 1))
    bank, held_out = embeddings(familiar(100, 0), points[scores.argsort()])
    # Labelled photos that look like socks get confident wrong answers.
    held_out = held_out.with_answers(*(each := outputs(familiar(70, 2)))[:1], np.full(210, -1))
    held_out = held_out.with_answers(
        *(socks := outputs(pixels("sock", 30, 3)))[:1], np.full(30, -1)
    )
    answers = np.zeros(240, ANSWER)
    answers["score"], answers["confidence"] = np.append(each[1], socks[1]), 0.9
    answers["wrong"][210:] = True
    before = Calibration.at_rate(scores, 0.05).with_errors(ErrorBound(answers, 0.05), strict=False)
    teacher = Teacher(before, bank, held_out, ReferenceOutliers({}), {})
    after = teacher.teach(examples_of(pixels("sock", 5, 4))).calibration
    assert (before.errors.min_confidence > 0.9, after.errors.min_confidence) == (True, 0)
    assert after.untaught().errors.min_confidence == before.errors.min_confidence
    assert after.untaught().threshold == before.threshold


def test_a_taught_bundle_rejects_the_kind_and_keeps_the_rate(bundle, tmp_path):
    socks = write_folder(tmp_path / "socks", pixels("sock", 5, 10))
    result = oodguard("teach", bundle, socks, "-o", tmp_path / "new", "--name", "socks")
    assert "from 5 examples" in result.stdout, result.stderr
    before, after = Guard.load(bundle), Guard.load(tmp_path / "new")
    fresh, known = pixels("sock", 50, 11), list(after.predict_many(familiar(300, 12)))
    assert np.mean([verdict.rejected for verdict in before.predict_many(fresh)]) < 0.2
    verdicts, table = list(after.predict_many(fresh)), (tmp_path / "new.examples.csv").read_text()
    assert all(each.rejected and f"{each.taught_example},photo-" in table for each in verdicts)
    low, high = after.calibration.interval(0.99)
    assert low < np.mean([verdict.rejected for verdict in known]) < high
    assert stats.kstest([verdict.p_value for verdict in known], "uniform").statistic < 0.1
    for verdict in known:
        assert verdict.rejected == (verdict.ood_score >= verdict.threshold)
        assert verdict.rejected or verdict.taught_example is None
    bright = after.predict(pixels("red", 1, 13, brightness=170)[0])
    assert (bright.rejected, bright.taught_example) == (True, None)
    # Releases that know of no lessons read format 1 only.
    assert json.loads((tmp_path / "new/manifest.json").read_text())["format_version"] == 2
    assert not any(b"photo-" in file.read_bytes() for file in (tmp_path / "new").iterdir())

    gloves = write_folder(tmp_path / "gloves", pixels("glove", 5, 14))
    both = Guard(teach_bundle(tmp_path / "new", gloves, tmp_path / "new", overwrite=True)[0])
    assert [both.predict(pixels(k, 1, 15)[0]).rejected for k in ("sock", "glove")] == [True, True]


def test_bad_examples_are_named(bundle, toy_bundle, tmp_path):
    def teach(name, images, source=bundle, **options):
        return teach_bundle(source, write_folder(tmp_path / name, images), None, **options)[1]

    socks, shirts = pixels("sock", 5, 10), pixels("red", 5, 20, brightness=112)
    outcome = teach("mixed", [*socks, shirts[0], socks[0], familiar(70, 1)[0]])
    assert [str(each) for each in outcome.refused] == [
        "photo-5.png: It looks like the known class red.",
        "photo-6.png: It repeats photo-0.png.",
        "photo-7.png: It is one of the familiar photos that set γ.",
    ]
    with pytest.raises(KnownClassError, match=r"photo-1\.png: It looks like the known class red"):
        teach("known", shirts)
    assert len(teach("forced", shirts, force=True).lesson.examples) == 5
    with pytest.raises(TooLargeError, match="at most 256"):
        teach("many", pixels("sock", 257, 0))
    with pytest.raises(CannotTeachError, match=r"no features\.safetensors"):
        teach("old", socks, toy_bundle)
    (tmp_path / "mixed/torn.png").write_bytes(b"")
    with pytest.raises(InvalidValueError, match=r"torn\.png"):
        teach_bundle(bundle, tmp_path / "mixed", tmp_path / "new")
    assert not (tmp_path / "new").exists()
