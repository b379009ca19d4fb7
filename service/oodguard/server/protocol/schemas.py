"""The JSON that the routes take and give, and how the OpenAPI document describes it."""

from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema

from oodguard.bundle.manifest import Manifest
from oodguard.calibration.outliers import ReferenceOutliers
from oodguard.errors import InvalidValueError, describe_invalid
from oodguard.guard import Verdict
from oodguard.server.state.revisions import Revision

FILE = {"type": "string", "format": "binary"}
FILES = {"type": "array", "items": FILE}
MAY_NEED_KEY: dict[str, Any] = {"security": [{}, {"HTTPBearer": []}]}
HISTOGRAM_BINS = 40

# As a plain array: many OpenAPI tools cannot read a tuple's schema.
Interval = Annotated[
    tuple[float, float],
    WithJsonSchema({"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}),
]
OutliersAccepted = Annotated[
    dict[str, float],
    Field(description="The share that γ lets in, of each kind of reference outlier."),
]
RevisionNumber = Annotated[int, Field(ge=1, lt=2**31)]


def example(**fields: Any) -> dict[str, Any]:
    """A body for /docs, which would else fill in every field, though some exclude each other."""
    return {"examples": [fields]}


class Problem(BaseModel):
    error: str = Field(description="A sentence that names the cause.")
    code: str


class BatchResults(BaseModel):
    results: list[Verdict | Problem] = Field(description="One for each file, in order.")


class ThresholdState(BaseModel):
    threshold: float
    reject_rate: float = Field(description="The target, or the rate that a γ set by hand implies.")
    confidence: float | None
    revision: int
    n: int = Field(description="The number of calibration scores.")
    reject_rate_interval: Interval = Field(description="95%, for the true rate.")
    groups: int | None = Field(
        description="Set where the photos came in so many related groups: the rate is approximate."
    )
    outliers_accepted: OutliersAccepted
    max_error: float | None = Field(description="The most wrong among answers that are acted on.")
    min_confidence: float = Field(description="A verdict below this is `uncertain`.")
    uncertain_rate: float | None = Field(description="Of the accepted calibration photos.")
    lessons: list[str] = Field(description="The ids of the lessons in force.")
    source: str
    created_at: datetime

    @classmethod
    def of(cls, revision: Revision, outliers: ReferenceOutliers, **more: object) -> Self:
        calibration = revision.calibration
        return cls(
            threshold=calibration.threshold,
            reject_rate=calibration.reject_rate,
            confidence=calibration.confidence,
            revision=revision.number,
            n=len(calibration.scores),
            reject_rate_interval=calibration.interval(),
            groups=calibration.groups,
            outliers_accepted=outliers.accepted_by(calibration),
            max_error=calibration.errors.max_error,
            min_confidence=calibration.errors.min_confidence,
            uncertain_rate=calibration.errors.uncertain_share(calibration.threshold),
            lessons=[lesson.id for lesson in calibration.lessons],
            source=revision.source,
            created_at=revision.created_at,
            **more,
        )


class ThresholdChange(ThresholdState):
    """After a dry run, `revision` is the one that is still live."""

    previous_threshold: float
    previous_outliers_accepted: OutliersAccepted
    dry_run: bool


class ThresholdHistory(BaseModel):
    revisions: list[ThresholdState] = Field(description="Oldest first.")


class ScoreHistogram(BaseModel):
    edges: list[float]
    counts: list[int]
    threshold: float
    revision: int


class ModelInfo(Manifest):
    digest: str
    device: str
    variant: str = Field(description="The bundle's graph that is in use.")
    device_note: str | None = Field(description="Why `auto` did not get CUDA.")
    limits: dict[str, int]
    review: bool = Field(description="Whether images are kept for review.")
    cannot_teach: str | None = Field(description="What teaching lacks, and how to get it.")
    examples: bool = Field(description="Whether it can show the nearest training photos.")


class AdminRequest(BaseModel):
    # A misspelt `dry_run` must not change γ.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    dry_run: bool = Field(False, description="Show the effect and change nothing.")


class ChangeRequest(AdminRequest):
    expected_revision: RevisionNumber | None = Field(None, description="409 unless it is live.")


class RateRequest(ChangeRequest):
    model_config = ConfigDict(json_schema_extra=example(reject_rate=0.05, dry_run=True))

    reject_rate: float | None = Field(None, description="Of in-distribution images; 0.05 is 5%.")
    confidence: float | None = Field(None, description="Keep under the rate with this probability.")
    max_error: float | None = Field(
        None, description="The most wrong labels among answers that are acted on; 1 for no bound."
    )
    groups: bool = Field(True, description="Count photos that belong together as one.")
    force: bool = Field(False, description="Take a γ from photos even if it lets in far more.")


class RecalibrateRequest(RateRequest):
    threshold: float | None = Field(None, description="γ by hand, in place of a rate.")


class RollbackRequest(ChangeRequest):
    model_config = ConfigDict(json_schema_extra=example(revision=1, dry_run=True))

    revision: RevisionNumber


def validated[Schema: BaseModel](
    schema: type[Schema], values: dict[str, Any], *, strict: bool
) -> Schema:
    """Check a body. Form fields are all text, so only JSON can be held to strict types."""
    try:
        return schema.model_validate(values, strict=strict)
    except ValidationError as error:
        problems = describe_invalid(error.errors())
        raise InvalidValueError(f"The request is not valid: {problems}.") from error


def takes(schemas_by_media_type: dict[str, Any]) -> dict[str, Any]:
    """Describe a body that the route reads for itself."""
    content = {media: {"schema": schema} for media, schema in schemas_by_media_type.items()}
    return {"requestBody": {"required": True, "content": content}}


def takes_json(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema()
    parts = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        # A reference to `#/$defs` would lead nowhere from inside the OpenAPI document.
        if isinstance(node, list):
            return [inlined(each) for each in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inlined(parts[node["$ref"].rpartition("/")[2]])
        return {key: inlined(value) for key, value in node.items()}

    return takes({"application/json": inlined(schema)})


def with_fields(required: str, **properties: object) -> dict[str, Any]:
    return {"type": "object", "required": [required], "properties": properties}


def blank_fields(model: type[BaseModel]) -> dict[str, Any]:
    """Describe a form's optional fields so that /docs leaves them blank, rather than at 0."""
    properties = model.model_json_schema()["properties"]
    return {name: {**schema, "example": ""} for name, schema in properties.items()}


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem} for status in statuses}
