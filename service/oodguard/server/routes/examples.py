"""Routes that show the training photos nearest to an image, under --examples."""

import asyncio
from typing import Annotated

from fastapi import Path, Query, Request, Response
from pydantic import BaseModel, Field

from oodguard.errors import NotFoundError
from oodguard.examples import Examples, Neighbour
from oodguard.images import ImageSource
from oodguard.server.protocol.schemas import problems
from oodguard.server.routes.admin import admin_routes
from oodguard.server.routes.predict import ONE_IMAGE, one_image_body
from oodguard.server.routes.review import PRIVATE, kept_png
from oodguard.server.service import Service, service_of
from oodguard.server.serving.deployment import Served

DEFAULT_COUNT, MOST_NEIGHBOURS = 4, 20

Count = Annotated[int, Query(ge=1, le=MOST_NEIGHBOURS, description="How many photos.")]

router = admin_routes("examples")


class Nearest(BaseModel):
    nearest: list[Neighbour] = Field(description="The most similar first.")
    among: int = Field(description="The number of photos searched.")
    fitted: bool = Field(description="False if the model was fitted on none of them.")
    model: str


@router.post("/examples/nearest", openapi_extra=ONE_IMAGE, responses=problems(415))
async def nearest_to_upload(
    request: Request, response: Response, count: Count = DEFAULT_COUNT
) -> Nearest:
    """The training photos most like an image, sent as to /predict. It does not count as traffic."""
    service = service_of(request)
    served, examples = _indexed(service)
    async with one_image_body(request) as body:
        image = (await body.single_image()).content
        response.headers.update(PRIVATE)
        return await _nearest(service, served, examples, image, count)


@router.get("/examples/nearest/{image_id}")
async def nearest_to_kept(
    request: Request,
    response: Response,
    image_id: Annotated[int, Path(ge=0, lt=2**63)],
    count: Count = DEFAULT_COUNT,
) -> Nearest:
    """The training photos most like an image that is kept for review."""
    service = service_of(request)
    served, examples = _indexed(service)
    response.headers.update(PRIVATE)
    png = await asyncio.to_thread(kept_png, request, image_id)
    return await _nearest(service, served, examples, png, count)


def _indexed(service: Service) -> tuple[Served, Examples]:
    if service.examples is None:
        raise NotFoundError("The server has no training photos; start it with --examples DIR.")
    served = service.served
    return served, service.examples.of(served.guard)


async def _nearest(
    service: Service, served: Served, examples: Examples, image: ImageSource, count: int
) -> Nearest:
    with service.queue.account() as take:
        take(1)
        scored = await served.dispatcher.score(image)
        if isinstance(scored, BaseException):
            raise scored
        nearest = await asyncio.to_thread(examples.nearest, scored.embedding, count)
    name = served.guard.manifest.name
    return Nearest(nearest=nearest, among=len(examples.photos), fitted=examples.fitted, model=name)
