"""`omni-serve serve`."""

from pathlib import Path
from typing import Annotated

import typer

MODEL_HELP = "A hub id, a folder or a shipped stage config. Default: Qwen3-TTS on a CUDA GPU, else a Piper voice."


def serve(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP, show_default=False)] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    stage_config: Annotated[Path | None, typer.Option(help="A stage config to use instead of the model's.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="STAGE.KEY=VALUE", help="Change one key of a stage.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API.")] = None,
) -> None:
    """Serve a model over HTTP."""
    # Imported here, so that --help and the other commands start at once.
    import uvloop

    from omni_serve.api import server
    from omni_serve.api.service import Service
    from omni_serve.deployment import deploy

    with server.listen(host, port) as listener:
        service = Service(deploy(model, stage_config, overrides or []), served_model_name)
        uvloop.run(server.serve(service, listener))
