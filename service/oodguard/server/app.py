"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from oodguard.errors import OodguardError
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.server.protocol.middleware import ObserveRequests, error_response
from oodguard.server.routes import (
    examples,
    inference_protocol,
    models,
    predict,
    review,
    status,
    teaching,
    threshold,
    traffic,
)
from oodguard.server.service import Service


def create_app(service: Service, hosts: AllowedHosts) -> ASGIApp:
    # The offline variant serves Swagger UI itself; FastAPI's own /docs loads it from a CDN.
    app: FastAPI = FastAPIOffline(
        title="oodguard",
        summary='An image classifier that can say "I don\'t know".',
        version=version("oodguard"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    app.add_middleware(ObserveRequests, metrics=service.metrics, hosts=hosts)
    for kind in (OodguardError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, error_response)
    for routes in (
        predict,
        inference_protocol,
        threshold,
        traffic,
        models,
        review,
        teaching,
        status,
    ):
        app.include_router(routes.router)
    app.include_router(threshold.admin_router)
    app.include_router(examples.router)
    app.mount("/static", status.PageFiles(directory=status.STATIC))
    return predict.Shortcut(app, service.metrics, hosts)
