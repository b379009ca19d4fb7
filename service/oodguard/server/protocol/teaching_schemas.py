"""The JSON of the routes that teach."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from oodguard.server.protocol.schemas import ChangeRequest, ThresholdChange, example
from oodguard.teaching.teacher import MOST_EXAMPLES, Refusal


class LessonRequest(ChangeRequest):
    name: str = Field("", description="What to call the lesson.")
    force: bool = Field(False, description="Teach even the examples that look like a known class.")


class TeachRequest(LessonRequest):
    model_config = ConfigDict(json_schema_extra=example(ids=[1], name="socks", dry_run=True))

    ids: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(
        [], max_length=MOST_EXAMPLES, description="Of images kept for review."
    )


class ExampleInfo(BaseModel):
    id: str = Field(description="What a verdict gives as `taught_example`.")
    name: str | None = Field(description="Null if it came in the bundle, which holds no photos.")


class LessonInfo(BaseModel):
    id: str
    name: str
    examples: list[ExampleInfo]


class Lessons(BaseModel):
    lessons: list[LessonInfo]
    revision: int
    most_examples: int = Field(MOST_EXAMPLES, description="In all lessons together.")


class LessonChange(ThresholdChange):
    lesson: LessonInfo
    refused: list[Refusal] = Field(description="The examples that were left out, and why.")
