"""The one training loop. It runs in rounds: mine outliers, take some steps, save a checkpoint."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oodguard.errors import UsageError
from oodguard_training.attacks.adversary import Adversary
from oodguard_training.objectives.base import Batch, Objective
from oodguard_training.progress import say, track
from oodguard_training.train.checkpoint import read_checkpoint, resume, save_checkpoint
from oodguard_training.train.feed import Feed, sample
from oodguard_training.train.mining import mine
from oodguard_training.train.optimizers import build_optimizers, rate_factor, set_rates
from oodguard_training.transforms.randomness import Draw

SCORING_BATCH = {"cpu": 64, "cuda": 512}
LOSS_WINDOW = 50


class Learner(nn.Module):
    """Batch in, loss out: all that has parameters, as the one module that DDP wants."""

    def __init__(self, network: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.network, self.objective = network, objective

    def forward(self, batch: Batch, outlier_weight: float) -> Tensor:
        return self.objective.loss(self.network, batch, outlier_weight)

    def attack_loss(self, images: Tensor) -> Tensor:
        return self.objective.attack_loss(self.network(images))

    def score(self, images: Tensor) -> Tensor:
        parts = images.split(SCORING_BATCH[images.device.type])
        return torch.cat([self.objective.score(self.network(part)) for part in parts])


def run_training(learner: Learner, feed: Feed, checkpoint: Path, title: str) -> None:
    """Train in place, from the checkpoint if there is one; leave the network in evaluation mode."""
    recipe, context, data = feed.recipe, feed.context, feed.data
    if recipe.preparation_images and data.outliers is not None:
        learner.objective.prepare(
            sample(data.pixels, recipe.preparation_images, feed.seed),
            sample(data.outliers, recipe.preparation_images, feed.seed),
            torch.Generator().manual_seed(feed.seed),
        )
    learner.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizers = build_optimizers(learner.network, learner.objective, recipe)
    saved = context.from_main(read_checkpoint(checkpoint) if context.is_main else {})
    done = resume(saved, learner, optimizers)
    steps = recipe.steps(len(data.pixels))
    progress = _take_steps(learner, optimizers, feed, range(done, steps), checkpoint)
    if context.is_main:
        if done:
            say(f"{title}: resuming after step {done} of {steps}")
        progress = track(progress, title, steps - done)
    losses = list(progress)[-LOSS_WINDOW:]
    if losses and context.is_main:
        say(f"{title}: final loss {sum(losses) / len(losses):.3f}")
    learner.eval()


def _take_steps(
    learner: Learner, optimizers: list[Optimizer], feed: Feed, left: range, checkpoint: Path
) -> Iterator[float]:
    """Take the steps that are `left`, yielding the loss of each."""
    recipe, context, steps = feed.recipe, feed.context, left.stop
    shared = context.synchronise(learner)
    # bfloat16 has float32's range, so neither the loss nor an attack's gradient needs scaling.
    mixed = _has_bf16(context.device) and (recipe.bf16_on_cpu or context.device.type != "cpu")
    precision = torch.autocast(context.device.type, torch.bfloat16, mixed, cache_enabled=False)

    round_steps = min(steps, recipe.round_steps or -(-len(feed.data.pixels) // recipe.batch_size))
    for first in left[::round_steps]:
        draw = _seed_round(feed, first)
        with precision:
            outliers = _choose_outliers(learner.eval(), feed, first, round_steps, draw)
        adversary = Adversary(outliers, recipe.attack, draw)
        for step in range(first, min(first + round_steps, steps)):
            inliers, labels = feed.inliers(step, draw)
            with precision:
                learner.eval()
                batch = Batch(
                    inliers,
                    labels,
                    adversary.next_batch(context.share(recipe.outliers), learner.attack_loss),
                    step / steps,
                )
                batch = learner.objective.perturb(
                    learner.network, batch, recipe.attack, draw.generator
                )
                loss = shared.train()(batch, recipe.outlier_weight)
            learner.zero_grad()
            loss.backward()
            set_rates(optimizers, rate_factor(recipe, step, steps))
            for optimizer in optimizers:
                optimizer.step()
            yield loss.item()
        if not all(weight.isfinite().all() for weight in learner.parameters()):
            raise UsageError(f"Training diverged by step {step + 1}: lower the learning rate.")
        if context.is_main:
            save_checkpoint(checkpoint, step + 1, learner, optimizers)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _seed_round(feed: Feed, first_step: int) -> Draw:
    """Seed afresh, so that a resumed run needs no saved random state to match an unbroken one."""
    own, shared = np.random.SeedSequence([feed.seed, first_step, feed.context.rank]).generate_state(
        2
    )
    torch.manual_seed(int(shared))
    return Draw(torch.Generator(feed.context.device).manual_seed(int(own)), feed.context.device)


def _choose_outliers(learner: Learner, feed: Feed, first: int, steps: int, draw: Draw) -> Tensor:
    """The uint8 outliers for the round of `steps` steps that begins at step `first`."""
    recipe = feed.recipe
    keep = feed.context.share(recipe.outliers) * -(-steps // recipe.attack.visits)
    if not keep:
        return torch.empty(0, 3, *feed.data.pixels.shape[1:3], dtype=torch.uint8)
    candidates = feed.outliers(first // steps, keep * recipe.mining.candidates, draw)
    if recipe.mining.candidates == 1:
        return torch.cat(list(candidates))
    quantile = recipe.mining.quantile
    return mine(candidates, learner.score, keep=keep, quantile=quantile, context=feed.context)
