"""`omni-serve bench`."""

import asyncio
import json
import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console

from omni_serve.entrypoints.cli.options import ClientKey, Extra, Url, check_writable, parse_extra, progress_bar
from omni_serve.errors import StartupError

if TYPE_CHECKING:
    from omni_serve.bench.load import Load
    from omni_serve.bench.results import Result
    from omni_serve.bench.target import Target


def bench(
    url: Url = "http://127.0.0.1:8000",
    clients: Annotated[str, typer.Option(metavar="N,N", help="Closed loops: callers who each ask again at once.")] = "",
    rates: Annotated[str, typer.Option(metavar="N,N", help="Open loops: requests a second.")] = "",
    seconds: Annotated[float, typer.Option(min=0.5, help="How long each load is measured.")] = 10,
    processes: Annotated[int, typer.Option(min=1, help="That share each load.")] = min(4, os.cpu_count() or 1),
    voice: Annotated[str, typer.Option(help="The voice to ask for.")] = "default",
    audio_format: Annotated[
        Literal["pcm", "mp3", "opus", "aac", "flac", "wav", "mulaw", "alaw"] | None,
        typer.Option(
            "--format", case_sensitive=False, help="The format to ask for. Default: pcm. Most clients get mp3."
        ),
    ] = None,
    frames: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="MIN MAX", help="A range for max_new_tokens, for weights that never stop."),
    ] = None,
    extra: Extra = "{}",
    api_key: ClientKey = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Write the figures here; - is standard output.")
    ] = None,
    plot_file: Annotated[Path, typer.Option("--plot", help="Draw first sound against load here.")] = Path("bench.png"),
    images: Annotated[bool, typer.Option("--images", help="Ask for pictures, not speech. It draws no plot.")] = False,
) -> None:
    """Load a running server, and report first sound, throughput and gaps. Default: 1, 4 and 16 clients."""
    from omni_serve.bench import images as image_bench
    from omni_serve.bench.load import Load
    from omni_serve.bench.results import plot, table
    from omni_serve.bench.target import SENTENCES, Target, format_to_measure

    loads = [Load(clients=int(n), frames=frames) for n in _numbers(clients or ("" if rates else "1,4,16"), int)]
    loads += [Load(rate=n, frames=frames) for n in _numbers(rates, float)]
    to_stdout = json_file == Path("-")
    for path in filter(None, (None if to_stdout else json_file, plot_file)):
        check_writable(path)
    if plot_file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError("--plot must end in .png, .svg or .pdf.")
    results: Sequence[Result | image_bench.ImageResult]
    if images:
        target: Target = image_bench.ImageTarget(url, api_key, parse_extra(extra))
        target.post(target.url_of(image_bench.ROUTE), {"prompt": SENTENCES[0]} | target.fields)  # It warms up too.
        with progress_bar() as bar:
            results = [
                asyncio.run(image_bench.measure(target, load, seconds))
                for load in bar.track(loads, description="Measuring")
            ]
        Console(stderr=to_stdout).print(image_bench.table(results))
    else:
        fields = {"voice": voice} | parse_extra(extra)
        target = Target(url, api_key, fields, format_to_measure(audio_format, fields))
        target.speak(SENTENCES[0], **({"max_new_tokens": frames[0]} if frames else {}))  # A refusal is shown in full.
        results = _measure_speech(target, loads, seconds, processes)
        Console(stderr=to_stdout).print(table(results))
        plot(results, plot_file)
        typer.echo(f"Drew {plot_file}.", err=True)
    figures = json.dumps([asdict(result) for result in results], indent=2)
    if to_stdout:
        typer.echo(figures)
    elif json_file:
        json_file.write_text(figures + "\n")
    if unmeasured := [result.label for result in results if not result.requests]:
        raise StartupError(f"No request began in the window at {', '.join(unmeasured)}. Raise --seconds.")
    if any(result.failures for result in results):
        raise typer.Exit(1)


def _measure_speech(target: "Target", loads: list["Load"], seconds: float, processes: int) -> list["Result"]:
    from omni_serve.bench.load import WARM_UP_SECONDS, Load, run_share
    from omni_serve.bench.results import Result

    results = []
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool, progress_bar() as bar:
        wait([pool.submit(run_share, target, Load(), (0, 0), 0) for _ in range(processes)])  # Starts them.
        task = bar.add_task("Measuring", total=len(loads))
        for number, load in enumerate(loads):
            began = time.monotonic()
            window = began + WARM_UP_SECONDS, began + WARM_UP_SECONDS + seconds
            shares = [
                Load(len(range(n, load.clients, processes)), load.rate / processes, load.frames)
                for n in range(processes)
            ]
            futures = [
                pool.submit(run_share, target, share, window, number * processes + n) for n, share in enumerate(shares)
            ]
            while wait(futures, timeout=0.2).not_done:
                bar.update(task, completed=number + min(1, (time.monotonic() - began) / (window[1] - began)))
            everyone = [heard for future in futures for heard in future.result()]
            results.append(Result.of(target.format.name, load, everyone, window))
    return results


def _numbers(listed: str, kind: type[float]) -> list[float]:
    try:
        numbers = [kind(number) for number in listed.replace(",", " ").split()]
    except ValueError:
        numbers = [0]
    if not all(0 < number < 10**6 for number in numbers):
        raise StartupError(f"'{listed}' is not a list of positive {'whole ' * (kind is int)}numbers, such as 1,8,32.")
    return sorted(set(numbers))
