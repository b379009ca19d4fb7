"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp

from oodguard.errors import OodguardError
from oodguard.server.protocol.hosts import AllowedHosts
from oodguard.server.protocol.middleware import ObserveRequests, error_response
from oodguard.server.protocol.proxies import BelowPrefix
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
from oodguard.server.serving.predictor import Predictor

SWAGGER_FILES = "static-offline-docs"


def create_app(service: Predictor, hosts: AllowedHosts) -> ASGIApp:
    # The offline variant serves Swagger UI's files itself; FastAPI's own come from a CDN.
    app: FastAPI = FastAPIOffline(
        title="oodguard",
        summary='An image classifier that can say "I don\'t know".',
        version=version("oodguard"),
        servers=[{"url": "."}],
        docs_url=None,
        redoc_url=None,
        static_url=f"/{SWAGGER_FILES}",
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.get("/docs", include_in_schema=False)(_docs)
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
    settings = service.settings
    served = BelowPrefix(predict.Shortcut(app, service.metrics, hosts), settings.root_path)
    if not settings.cors_origins:
        return served
    return CORSMiddleware(
        served,
        allow_origins=settings.cors_origins.split(","),
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After", "X-Request-Id", "Inference-Header-Content-Length"],
    )


async def _docs() -> HTMLResponse:
    """With relative links, which hold behind any proxy."""
    return get_swagger_ui_html(
        title="oodguard",
        openapi_url="openapi.json",
        swagger_js_url=f"{SWAGGER_FILES}/swagger-ui-bundle.js",
        swagger_css_url=f"{SWAGGER_FILES}/swagger-ui.css",
        swagger_favicon_url=f"{SWAGGER_FILES}/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )
