"""The JSON that the review routes take and give."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from oodguard.server.protocol.schemas import RateRequest, example

Id = Annotated[int, Field(ge=0, lt=2**63)]
Reason = Literal["cluster", "near_threshold"]


class ReviewImage(BaseModel):
    id: int
    name: str
    seen_at: datetime
    expires_at: datetime
    ood_score: float
    predicted: str
    rejected: bool = Field(description="At the threshold that was live when it arrived.")
    sampled: bool
    labelled: bool
    label: str | None = Field(description="Null on a labelled image means: of no class.")
    reason: Reason | None = Field(description="Why it is in the queue, if it is.")


class HiddenImages(BaseModel):
    images: int
    labelled: int


class Review(BaseModel):
    rejects: list[list[ReviewImage]] = Field(description="In groups by likeness, largest first.")
    sample: list[ReviewImage] = Field(description="Drawn from all traffic, oldest first.")
    queue: list[ReviewImage] = Field(
        description="Accepted images that are worth a look: by reason, the most suspect first."
    )
    queue_groups: list[list[int]] = Field(description="The ids of its clusters, by likeness.")
    labelled: list[ReviewImage] = Field(description="Every labelled image, oldest first.")
    size: int = Field(description="The most images in the sample, and the most other rejects.")
    queue_size: int = Field(description="The most unlabelled images in the queue.")
    sample_full: bool = Field(description="If so, it takes no new images.")
    rejects_full: bool = Field(description="If so, unlabelled ones make way for new ones.")
    skipped: int = Field(description="Rejects that this replica has dropped since it started.")
    hidden: HiddenImages = Field(description="Kept under models that are not in service.")


class ImagesRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra=example(ids=[1]))

    ids: list[Id] = Field(min_length=1, max_length=10_000, fail_fast=True)


class LabelRequest(ImagesRequest):
    model_config = ConfigDict(json_schema_extra=example(ids=[1], label="shirt"))

    label: str | None = Field(description="A class, known or new; null for images of no class.")
    replace: bool = Field(True, description="False passes over images that have a label.")


class SampleRequest(RateRequest):
    through: Id | None = Field(None, description="Leave out images that came after this id.")


class Counted(BaseModel):
    images: int


class Labelled(Counted):
    label: str | None = Field(description="In the spelling that was already in use, if any.")
