"""The `omni-serve` command."""

import logging
import sys

import typer

from omni_serve.cli.serve import serve
from omni_serve.errors import StartupError, UnavailableError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)


@app.callback()
def _describe() -> None:
    """A speech server with an OpenAI-compatible API. With no command, it serves."""


def main() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("omni_serve").setLevel(logging.INFO)
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] != "--help"):
        arguments.insert(0, "serve")
    try:
        app(arguments, prog_name="omni-serve")
    except (StartupError, UnavailableError) as error:
        sys.exit(f"omni-serve: {error}")
