"""python -m benchmarks.random_weights NAME FOLDER [--frames N]

OMNI_SERVE_REFERENCE_DATA must name the published configs and tensor listings.
"""

import argparse
import os
from pathlib import Path
from pkgutil import resolve_name

import torch

from benchmarks.random_weights.speech import qwen3_tts_ending_after
from benchmarks.random_weights.tensors import TensorWriter
from tests.support import checkpoints, yue2

WRITERS = {
    "cosyvoice3": "speech:write_cosyvoice3",
    "fish-s2": "speech:write_fish_s2",
    "voxtral-tts": "speech:write_voxtral_tts",
    "omnivoice": "speech:write_omnivoice",
    "glm-tts": "speech:write_glm_tts",
    "dots-tts": "speech:write_dots_tts",
    "minimax-music3": "speech:write_minimax_music3",
    "sana": "images:write_sana",
    "qwen-image": "images:write_qwen_image",
    "qwen-image-edit": "images:write_qwen_image_edit",
    "glm-image": "images:write_glm_image",
    "bagel": "images:write_bagel",
    "sana-video": "images:write_sana_video",
    "minimax-h3": "images:write_minimax_h3",
    "chat": "chat:write_chat",
    "qwen3-omni": "chat:write_qwen3_omni",
    "qwen2.5-omni": "chat:write_qwen2_5_omni",
    "minicpm-o": "chat:write_minicpm_o",
    "step-audio2": "chat:write_step_audio2",
}
"""Named after the models' stage configs. Each is imported only when it is used, as only some need diffusers."""
QWEN3_TTS = ("0.6B-Base", "0.6B-CustomVoice", "1.7B-Base", "1.7B-CustomVoice", "1.7B-VoiceDesign")


def write(name: str, data: Path, folder: Path, tensors: TensorWriter, frames: int | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if name in QWEN3_TTS:
        to_weight = qwen3_tts_ending_after(frames) if frames else None
        checkpoints.write_full_size(folder, data / "qwen3-tts", name, tensors.device, to_weight)
    elif name == "yue2":
        yue2.write_full_size(folder, data / "yue2", tensors.device)
    else:
        resolve_name(f"benchmarks.random_weights.{WRITERS[name]}")(data, folder, tensors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("name", choices=[*QWEN3_TTS, "yue2", *WRITERS])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--frames", type=int, help="Qwen3-TTS ends each segment after so many. Default: never.")
    arguments = parser.parse_args()
    if arguments.frames is not None and not (arguments.name in QWEN3_TTS and 2 < arguments.frames <= 512):
        parser.error("--frames is for Qwen3-TTS, from 3 to 512.")
    if "OMNI_SERVE_REFERENCE_DATA" not in os.environ:
        parser.error("OMNI_SERVE_REFERENCE_DATA is not set.")
    if arguments.folder.exists() and any(arguments.folder.iterdir()):
        parser.error(f"{arguments.folder} is not empty.")
    writer = TensorWriter("cuda" if torch.cuda.is_available() else "cpu")
    write(
        arguments.name,
        Path(os.environ["OMNI_SERVE_REFERENCE_DATA"], "models"),
        arguments.folder,
        writer,
        arguments.frames,
    )
