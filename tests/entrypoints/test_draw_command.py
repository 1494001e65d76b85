import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.diffusion import (
    MOST_DIFFERENCE,
    difference,
    frames_of,
    oracle,
    photo,
    write_qwen_image,
    write_sana_video,
)

pytestmark = pytest.mark.engine


def draw(folder, *arguments):
    command = [sys.executable, "-m", "omni_serve", "draw", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_it_writes_numbered_files_of_the_pipelines_pictures(tmp_path):
    model = write_qwen_image(tmp_path / "model")
    flags = ("--size", "96x64", "--steps", 2, "--seed", 7, "-n", 2, "--set", "*.dtype=float32")
    flags += ("--extra", '{"extra_params": {"raw": true}}')
    result = draw(tmp_path, "A fox", "--model", model, "-o", "fox.PNG", *flags)
    assert "Wrote fox-2.PNG: 96x64, with the seed 8." in result.stderr
    expected = oracle(model, 8, "96x64", prompt="A fox", num_inference_steps=2)
    assert difference(np.asarray(Image.open(tmp_path / "fox-2.PNG")), expected) <= MOST_DIFFERENCE


def test_an_edit_gets_its_mask(tmp_path):
    photo(64, 64).save(tmp_path / "cat.png")
    photo(64, 80).save(tmp_path / "mask.png")
    model = write_qwen_image(tmp_path / "model", "QwenImageEditPipeline")
    result = draw(tmp_path, "A hat", "--model", model, "--image", "cat.png", "--mask", "mask.png", "--steps", 2)
    assert "`mask` must have the width and the height" in result.stderr


def test_it_writes_a_video_from_a_first_frame(tmp_path):
    photo(120, 200).save(tmp_path / "first.jpg")
    flags = ("--image", "first.jpg", "--steps", 1, "--seconds", 0.3, "--seed", 7)
    result = draw(tmp_path, "A fox", "--model", write_sana_video(tmp_path / "model"), "-o", "fox.mp4", *flags)
    assert "Wrote fox.mp4: 490x816, with the seed 7." in result.stderr
    assert frames_of((tmp_path / "fox.mp4").read_bytes()).shape == (5, 816, 490, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "fox.gif"], "does not tell a format"),
        (["--seconds", "3"], "no option `seconds`"),
        (["-o", "fox.mp4", "-n", "2"], "one at a time"),
        (["--size", "huge"], "WIDTHxHEIGHT"),
        (["--image", "missing.png"], "Cannot read missing.png"),
        (["--extra", '{"output_format": "jpeg"}'], "gives the format"),
        (["--mask", "cat.png"], "--mask is for editing"),
        (["--image", "cat.png", "-o", "cat.png"], "is a picture to edit"),
    ],
)
def test_mistakes_are_named_before_any_model_is_fetched(tmp_path, arguments, message):
    photo(8, 8).save(tmp_path / "cat.png")
    result = draw(tmp_path, "A fox", *arguments)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
