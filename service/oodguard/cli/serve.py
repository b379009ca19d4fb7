"""The command `oodguard serve`."""

from typing import Annotated

import typer

from oodguard.options import DEFAULT_BUNDLE, DEFAULT_HOST, DEFAULT_PORT, Device


def serve(
    bundle: Annotated[
        str | None,
        typer.Argument(
            help="A bundle's folder, or a shipped bundle's name.",
            metavar="[BUNDLE]",
            show_default=DEFAULT_BUNDLE,
        ),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to bind.", show_default=DEFAULT_HOST)
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="0 picks a free one.", show_default=str(DEFAULT_PORT))
    ] = None,
    allowed_hosts: Annotated[
        str | None,
        typer.Option(
            help="Host names to answer to besides loopback ones, with commas between; * for any.",
            show_default="none on a loopback address, else any",
        ),
    ] = None,
    cors_origins: Annotated[
        str | None,
        typer.Option(
            help="Web pages that may call it, as https://shop.example, with commas between.",
            show_default="none",
        ),
    ] = None,
    root_path: Annotated[
        str | None, typer.Option(help="A path prefix that the proxy does not strip, as /guard.")
    ] = None,
    device: Annotated[
        Device | None, typer.Option(help="auto uses CUDA where it works.", show_default="auto")
    ] = None,
    workers: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="Processes that take requests; auto goes by the cores and the model.",
            show_default="auto",
        ),
    ] = None,
    state: Annotated[
        str | None,
        typer.Option(
            help="A folder for γ's history and the generated token, or a postgresql:// URL.",
            show_default="~/.local/state/oodguard",
        ),
    ] = None,
    models: Annotated[
        str | None,
        typer.Option(help="The only folder from which a swap may load.", show_default="models"),
    ] = None,
    examples: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The training photos, to show the nearest to an image."),
    ] = None,
    review: Annotated[
        bool | None, typer.Option(help="Keep rejects, a random sample and likely lookalikes.")
    ] = None,
    review_size: Annotated[
        int | None, typer.Option(help="The most rejects kept, and the most sampled images.")
    ] = None,
    review_queue_size: Annotated[
        int | None, typer.Option(help="The most accepted images kept as worth a look; 0 for none.")
    ] = None,
    review_days: Annotated[float | None, typer.Option(help="How long an image is kept.")] = None,
    review_sample_rate: Annotated[
        float | None, typer.Option(help="The share of all images drawn for the sample.")
    ] = None,
    idle_seconds: Annotated[
        int | None, typer.Option(help="How long a silent client keeps its connection.")
    ] = None,
    linger_seconds: Annotated[
        int | None, typer.Option(help="How long to go on serving, not ready, after SIGTERM.")
    ] = None,
    max_queue: Annotated[
        int | None, typer.Option(help="Images that may wait or be at work before a 503.")
    ] = None,
    max_batch: Annotated[int | None, typer.Option(help="Files in one batch request.")] = None,
    upload_budget_mb: Annotated[
        int | None, typer.Option(help="Megabytes of uploads held at once before a 503.")
    ] = None,
    log_level: Annotated[
        str | None, typer.Option(help="info logs each request; warning logs only faults.")
    ] = None,
) -> None:
    """Serve a bundle over HTTP. Each option is also an OODGUARD_* variable."""
    given = {name: value for name, value in locals().items() if value is not None}
    from oodguard.server.run import run
    from oodguard.server.settings import load_settings

    run(load_settings(**given))
