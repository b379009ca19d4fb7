"""`oodguard train`, from folders to a served bundle."""

import inspect
import os
import shutil
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from oodguard import Guard
from oodguard.errors import UsageError
from oodguard.images import InputSpec
from oodguard_training.commands import train as command
from oodguard_training.data import named_sets, pools
from oodguard_training.data.photos import Photo, read_photos
from oodguard_training.data.pixel_cache import cached_pixels
from oodguard_training.data.sources import Entry
from oodguard_training.guards.weights import restore_guard
from oodguard_training.metrics import auroc
from oodguard_training.objectives import OBJECTIVES
from oodguard_training.tensors import to_pixels
from oodguard_training.train import loop
from oodguard_training.train.config import Method, TrainConfig
from oodguard_training.train.distributed import ALONE
from oodguard_training.train.feed import take
from oodguard_training.train.run import plan, read_data, train, train_stage
from oodguard_training.transforms.augmentation import smooth_noise
from oodguard_training.transforms.randomness import Draw

COLOURS = {"red": (200, 50, 50), "green": (50, 200, 50), "blue": (50, 50, 200)}
COLOURS["olive"] = (125, 125, 50)


def paint(folder, colour, count, seed):
    """Blotches around one colour, far enough apart not to be taken for copies."""
    folder.mkdir(parents=True)
    blotches = np.random.default_rng(seed).normal(COLOURS[colour], 30, (count, 4, 4, 3))
    for number, pixels in enumerate(blotches.clip(0, 255).astype(np.uint8)):
        Image.fromarray(pixels).resize((16, 16)).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("train")
    for seed, name in enumerate(["photos/red", "photos/green", "outliers/blue"]):
        paint(root / name, Path(name).name, 60, seed)
    return root


@pytest.fixture
def request_for(folders, tmp_path):
    def build(method="atom", **options):
        pool = () if OBJECTIVES[method].outliers != "required" else (folders / "outliers",)
        usual = {"outliers": pool, "network": "tiny", "size": 16, "epochs": 6, "batch_size": 16}
        options = usual | {"cache": folders / "cache", "device": "cpu", "groups": False} | options
        return TrainConfig(method, folders / "photos", tmp_path / "bundle", **options)

    return build


@pytest.mark.parametrize("method", OBJECTIVES)
def test_every_method_learns_and_is_served(method, request_for, tmp_path):
    request = request_for(method)
    bundle = train(request).bundle
    guard = Guard.load(request.output)
    photos = paint(tmp_path / "fresh", "red", 10, seed=7)
    verdicts = [guard.predict(photo) for photo in photos]
    assert [verdict.label for verdict in verdicts] == ["red"] * 10
    strangers = [guard.predict(photo) for photo in paint(tmp_path / "other", "blue", 10, seed=8)]
    # CCU's mixtures explain these outliers on their own, which leaves its classifier untaught.
    if request.outliers and method != "ccu":
        assert sum(verdict.rejected for verdict in strangers) >= 9
    else:
        inside = paint(tmp_path / "red", "red", 50, seed=9)
        # Between the two classes, even a network that was shown no outlier is unsure.
        outside = paint(tmp_path / "olive", "olive", 50, seed=9)
        if method in ("ceda", "acet"):
            draw = Draw(torch.Generator().manual_seed(9), ALONE.device)
            outside = to_pixels(smooth_noise(draw.uniform((50, 3, 16, 16)), draw))
        scores = ([v.ood_score for v in guard.predict_many(side)] for side in (inside, outside))
        assert auroc(*scores) > 0.8
    pixels = np.stack([Image.open(photo) for photo in photos])
    scores = restore_guard(bundle)(take(pixels, np.arange(10)) / 255)[1]
    assert scores.tolist() == pytest.approx([v.ood_score for v in verdicts], abs=1e-3)
    assert not (tmp_path / "bundle.checkpoints").exists()


def test_a_sentinel_is_joined_into_the_served_graph(request_for, folders):
    request = request_for("standard", outliers=(folders / "outliers",), sentinel_epochs=8)
    published = train(replace(request, half=True))
    strangers = np.stack([Image.open(path) for path in folders.glob("outliers/blue/*")])
    served = Guard(published.bundle).engine.run(strangers[:8])[1]
    restored = restore_guard(published.bundle)(take(strangers, np.arange(8)) / 255)[1]
    assert served == pytest.approx(restored.numpy(), abs=0.1)
    assert (served >= published.bundle.manifest.calibration.threshold).all()
    assert str(folders) not in (request.output / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("method", "recipe"), [("atom", "default"), ("sofl", "paper"), ("ccu", "paper")]
)
def test_a_killed_run_resumes_to_the_same_weights(method, recipe, request_for, monkeypatch):
    request = request_for(method, recipe=recipe, epochs=1)
    data = read_data(request)
    (stage,) = plan(request, data)
    stage = replace(stage, recipe=replace(stage.recipe, round_steps=2))
    elsewhere = replace(request, checkpoints=request.output.with_name("unbroken"))
    unbroken = train_stage(stage, elsewhere, data, ALONE)
    save, saved = loop.save_checkpoint, []

    def save_and_die(path, step, *state):
        save(path, step, *state)
        saved.append(step)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "save_checkpoint", save_and_die)
    expected = [2, 4, 6] * (2 if stage.recipe.plain_epochs else 1)
    for _ in expected:
        with pytest.raises(KeyboardInterrupt):
            train_stage(stage, request, data, ALONE)
    resumed = train_stage(stage, request, data, ALONE)
    assert saved == expected
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def test_another_recipe_does_not_resume_from_this_one(request_for, tmp_path):
    for rate in (0.01, 0.02):
        request = request_for("oe", epochs=0.1, learning_rate=rate, checkpoints=tmp_path / "kept")
        data = read_data(request)
        train_stage(plan(request, data)[0], request, data, ALONE)
    first, second = (load_file(file) for file in (tmp_path / "kept").iterdir())
    assert not torch.equal(first["model/network.head.bias"], second["model/network.head.bias"])


WORKER = """
import sys, torch
from pathlib import Path
from oodguard_training.train import run as job
from oodguard_training.train.mining import mine
from safetensors.torch import save_model

root, out = map(Path, sys.argv[1:])
train_stage = job.train_stage

def observed(stage, request, data, context):
    levels = (4 * context.rank + torch.arange(4)).byte().view(4, 1, 1, 1)
    kept = mine([levels], torch.flatten, keep=2, quantile=0.125, context=context)
    (out / f"mined{context.rank}").write_text(str(kept.flatten().tolist()))
    guard = train_stage(stage, request, data, context)
    save_model(guard.network.head, out / f"head{context.rank}")
    return guard

job.train_stage = observed
job.train(job.TrainConfig("atom", root / "photos", out / "bundle", (root / "outliers",),
                          device="cpu",
                      network="tiny", size=16, epochs=6, batch_size=16, cache=out / "cache"))
"""


def test_two_processes_mine_and_train_together(folders, tmp_path):
    script = tmp_path / "worker.py"
    script.write_text(WORKER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    arguments = [*torchrun, *loopback, script, folders, tmp_path]
    subprocess.run(arguments, check=True, timeout=600, env=environment)
    # Of the scores 0 to 7, mining keeps 1 to 4, whichever process holds them.
    assert [(tmp_path / f"mined{rank}").read_text() for rank in (0, 1)] == ["[1, 2, 3]", "[4]"]
    heads = [load_file(tmp_path / f"head{rank}") for rank in (0, 1)]
    torch.testing.assert_close(*heads, atol=0, rtol=0)
    guard = Guard.load(tmp_path / "bundle")
    assert guard.predict(folders / "photos/green/0.png").label == "green"
    assert guard.predict(folders / "outliers/blue/0.png").rejected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"outliers": ()}, "atom trains on outliers"),
        ({"method": "standard", "sentinel_epochs": 1}, "A sentinel trains on outliers"),
        ({"method": "standard", "outliers": (Path(),)}, "uses no outliers"),
        ({"outliers": (Path("nowhere"),)}, "nowhere is not a folder"),
        ({"skip_outliers": Path("nowhere.txt")}, "cannot be read"),
        ({"network": "resnet19"}, "no model named resnet19"),
        ({"network": "resnet18.bogus", "outliers": (Path("nowhere"),)}, "Did you mean resnet18"),
        ({"pretrained": True}, "no pretrained weights"),
        ({"size": 4}, "--size must be at least 16"),
        ({"epochs": 0}, "epochs must be above 0"),
        ({"quantile": 0.9}, "from 0 to 0.5"),
        ({"method": "oe", "quantile": 0.1}, "does not mine"),
        ({"learning_rate": 1e30, "recipe": "paper"}, "diverged"),
    ],
)
def test_bad_requests_are_refused_with_the_cause(options, cause, request_for):
    with pytest.raises(UsageError, match=cause):
        train(request_for(**options))


def test_refuses_to_train_against_its_own_photos_or_over_other_files(request_for, folders):
    with pytest.raises(UsageError, match="include the training photos"):
        train(request_for(outliers=(folders,)))
    with pytest.raises(UsageError, match="is not a bundle"):
        train(replace(request_for(), output=folders / "photos"))


def test_the_command_offers_every_method_and_every_setting():
    assert get_args(Method) == tuple(OBJECTIVES)
    assert set(inspect.signature(command.train).parameters) == {f.name for f in fields(TrainConfig)}


def test_the_pixel_cache_is_private_written_once_and_mended(tmp_path, monkeypatch):
    paths, spec = paint(tmp_path / "pool", "red", 3, seed=0), InputSpec(height=16, width=16)
    photos = read_photos([Entry(path, "", "") for path in paths], spec)[0]
    expected = [Image.open(path) for path in paths]
    pixels = cached_pixels(photos, spec, tmp_path / "cache", "outliers")
    assert isinstance(pixels, np.memmap)
    assert np.array_equal(pixels, expected)
    [file] = (tmp_path / "cache").glob("*.pixels")
    assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.delattr(Photo, "read")
        assert len(cached_pixels(photos, spec, tmp_path / "cache", "outliers")) == 3
    file.write_bytes(bytes(pixels.nbytes))
    assert np.array_equal(cached_pixels(photos, spec, tmp_path / "cache", "outliers"), expected)


@pytest.mark.parametrize("line", ["café", "Café/", "cafe\u0301", "./café/images", "café\\images"])
def test_listed_outlier_folders_are_left_out(tmp_path, line):
    kept = paint(tmp_path / "pool/blue/images", "blue", 2, seed=0)
    paint(tmp_path / "pool/cafe\u0301/images", "red", 2, seed=0)
    (tmp_path / "skip.txt").write_text(f"# overlap\n{line}  # one of ours\n", encoding="utf-8")
    pool = pools.list_pool([tmp_path / "pool"], tmp_path / "skip.txt", None, tmp_path)
    assert pool.outliers == kept
    (tmp_path / "skip.txt").write_text("caff\n")
    with pytest.raises(UsageError, match="no outliers are in: caff"):
        pools.list_pool([tmp_path / "pool"], tmp_path / "skip.txt", None, tmp_path)


def test_copies_of_calibration_photos_are_never_outliers(request_for, folders, tmp_path):
    strangers = paint(tmp_path / "pool", "blue", 9, seed=30)
    for number, own in enumerate(folders.glob("photos/*/*")):
        copy = Image.open(own).resize((64, 64)) if number % 2 else Image.open(own)
        copy.save(tmp_path / "pool" / f"copy{number}.png")
    outliers = read_data(request_for(outliers=(tmp_path / "pool",))).training.outliers
    assert np.array_equal(outliers, [Image.open(path) for path in strangers])


def test_train_takes_the_options_that_fit_does(request_for, tmp_path):
    for seed, name in enumerate(["red", "green"]):
        paint(tmp_path / "field" / name, name, 30, seed=40 + seed)
    options = {"calibration": tmp_path / "field", "confidence": 0.95, "max_error": 0.1}
    summary = train(request_for("standard", serving_only=True, **options))
    calibration = summary.bundle.calibration
    assert (len(summary.dataset.train), len(calibration.scores)) == (120, 60)
    assert calibration.threshold > calibration.scores.max()
    assert calibration.errors.max_error == 0.1
    assert not summary.bundle.has("weights.safetensors")
    assert "It lets in" in summary.report_path.read_text()


@pytest.mark.parametrize("text", ["red/ruby  # ours\n", "\ufeff red / ruby \r\n\r\n"])
def test_adopted_photos_are_trained_on_but_never_calibrate(text, request_for, folders, tmp_path):
    paint(tmp_path / "pool/blue", "blue", 5, seed=20)
    adopted = paint(tmp_path / "pool/ruby/images", "red", 30, seed=21)
    for own in folders.glob("photos/red/*"):
        shutil.copy(own, tmp_path / "pool/ruby" / own.name)
    (tmp_path / "adopt.txt").write_bytes(text.encode())
    request = request_for(outliers=(tmp_path / "pool",), adopt_outliers=tmp_path / "adopt.txt")
    data, plain = read_data(request), read_data(request_for()).dataset
    dataset = data.dataset
    assert len(data.training.outliers) == 5
    assert [p.path for p in dataset.calibration] == [p.path for p in plain.calibration]
    # Copies of the user's own photos stay out, or calibration photos would be trained on.
    gained = [photo for photo in dataset.train if photo.path.is_relative_to(tmp_path)]
    assert sorted(photo.path for photo in gained) == adopted
    assert {dataset.classes[photo.label] for photo in gained} == {"red"}
    assert {photo.digest for photo in gained} <= dataset.fitted
    assert len(data.training.pixels) == len(plain.train) + 30


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ruby", "must be class/folder, and 'ruby' is not"),
        ("# red/ruby", "lists no folder"),
        ("red/rubby", "no outliers are in: rubby"),
        ("pink/ruby", "classes that .* lacks: pink"),
        ("red/ruby\ngreen/ruby", "'ruby' to two classes"),
        ("red/ruby\nred/blue", "no outlier images"),
    ],
)
def test_a_wrong_adoption_is_refused_with_the_cause(text, cause, request_for, tmp_path):
    for seed, name in enumerate(["blue", "ruby"]):
        paint(tmp_path / "pool" / name, "blue", 2, seed)
    (tmp_path / "adopt.txt").write_text(text)
    with pytest.raises(UsageError, match=cause):
        train(request_for(outliers=(tmp_path / "pool",), adopt_outliers=tmp_path / "adopt.txt"))


def test_a_named_set_is_unpacked_once_and_gives_only_training_outliers(tmp_path, monkeypatch):
    class Download(list):
        classes = ("cat", "dog")

        def __init__(self, root, train, download):
            super().__init__((Image.new("RGB", (32, 32)), label) for label in range(1 + train))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchvision.datasets.CIFAR10", Download)
    folder = named_sets.locate(Path("cifar10"), tmp_path / "cache")
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*.png")}
    assert files == {"train/cat/0.png", "train/dog/1.png", "test/cat/0.png"}
    monkeypatch.delattr("torchvision.datasets.CIFAR10")
    assert len(pools.list_pool([Path("cifar10")], None, None, tmp_path / "cache").outliers) == 2
