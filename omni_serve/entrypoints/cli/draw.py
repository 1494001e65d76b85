"""`omni-serve draw`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_serve.entrypoints.cli.options import (
    Extra,
    Overrides,
    StageConfig,
    check_writable,
    parse_extra,
    parse_overrides,
    progress_bar,
)
from omni_serve.entrypoints.output_files import replacing
from omni_serve.errors import StartupError
from omni_serve.logs import set_up_logging

_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
_VIDEO_SUFFIX = ".mp4"
_EDIT_MODEL = "Qwen/Qwen-Image-Edit-2511"


def draw(
    prompt: Annotated[str, typer.Argument(help="What to draw or, with --image, what to change.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .png, .jpg, .webp or .mp4 file. With -n, its name gets a number.")
    ] = Path("picture.png"),
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture to edit, or a video's first frame. Repeat it to edit several.")
    ] = None,
    mask: Annotated[
        Path | None, typer.Option(help="As large as the first --image, and transparent where that is to change.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"Default: sana, sana-video for a video, and {_EDIT_MODEL} for an edit.")
    ] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. Default: the model's own.")] = None,
    count: Annotated[int, typer.Option("-n", help="How many pictures, each with the next seed.")] = 1,
    seconds: Annotated[float | None, typer.Option(help="A video's length. Default: the model's own.")] = None,
    steps: Annotated[int | None, typer.Option(help="Denoising steps. Default: the model's own.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(help="What to steer away from.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same picture.")] = None,
    extra: Extra = "{}",
    stage_config: StageConfig = None,
    overrides: Overrides = None,
) -> None:
    """Write a picture, an edit or a video from a prompt, with no server left running."""
    from omni_serve.entrypoints.python import load
    from omni_serve.entrypoints.python_pictures import Picture, Video, make_image_request, make_video_request

    set_up_logging()
    logging.getLogger("omni_serve.serving.manager").setLevel(logging.WARNING)  # One picture needs no memory plan.
    logging.getLogger("omni_serve.serving.model").setLevel(logging.WARNING)
    suffix = output.suffix.lower()
    is_video = suffix == _VIDEO_SUFFIX
    if suffix not in _FORMATS and not is_video:
        suffixes = ", ".join([*_FORMATS, _VIDEO_SUFFIX])
        raise StartupError(f"The name {output} does not tell a format. End it in one of {suffixes}.")
    given = {
        "size": size,
        "seconds": seconds,
        "num_inference_steps": steps,
        "negative_prompt": negative_prompt,
        "seed": seed,
    }
    options: Any = {key: value for key, value in given.items() if value is not None} | parse_extra(extra)
    sources = image or []
    first_frame = sources[0] if sources else None
    # Whatever can be refused is refused before the model takes its time to load.
    if mask and (is_video or not sources):
        raise StartupError("--mask is for editing a picture. Give that as --image, and write a picture.")
    if is_video:
        if count != 1 or len(sources) > 1:
            raise StartupError("Videos are made one at a time, and from at most one --image.")
        make_video_request(prompt, first_frame, options)
    else:
        options = {"n": count, "output_format": _FORMATS[suffix]} | options
        request = make_image_request(prompt, sources, options, mask)
        if request.output_format != _FORMATS[suffix]:
            raise StartupError(f"The name {output} gives the format. Leave `output_format` out of --extra.")
        count = request.n
    paths = _output_paths(output, count, [*sources, mask] if mask else sources)
    default_model = None if stage_config else "sana-video" if is_video else _EDIT_MODEL if sources else "sana"
    with (
        load(model or default_model, stage_config=stage_config, overrides=parse_overrides(overrides)) as loaded,
        progress_bar() as bar,
    ):
        task = bar.add_task("Drawing", total=None)

        def show(_: str, done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        pictures: list[Picture | Video]
        if is_video:
            pictures = [loaded.make_video(prompt, image=first_frame, on_progress=show, **options)]
        else:
            pictures = [*loaded.draw(prompt, images=sources, mask=mask, on_progress=show, **options)]
    for path, picture in zip(paths, pictures, strict=True):
        try:
            with replacing(path) as partial:
                partial.write_bytes(picture.data)
        except OSError as error:
            raise StartupError(f"Cannot write {path}: {error.strerror}.") from None
        typer.echo(f"Wrote {path}: {picture.width}x{picture.height}, with the seed {picture.seed}.", err=True)


def _output_paths(output: Path, count: int, sources: list[Path]) -> list[Path]:
    paths = [output] if count == 1 else [output.with_stem(f"{output.stem}-{index + 1}") for index in range(count)]
    for path in paths:
        check_writable(path)
        if path.exists() and any(path.samefile(source) for source in sources):
            raise StartupError(f"{path} is a picture to edit, or its mask. Give the result another name.")
    return paths
