"""Writes full-size checkpoints with random weights. They cost the same work as the real ones.

python -m benchmarks.random_weights NAME FOLDER

NAME is yue2, chat (the shape of Qwen3-1.7B) or a Qwen3-TTS checkpoint such as 1.7B-CustomVoice.
OMNI_SERVE_REFERENCE_DATA must name the published configs and tensor listings.
"""

import os
import shutil
import sys
from pathlib import Path

import torch

from tests.support import checkpoints, yue2

CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"
)


def write_chat(folder: Path, tokenizer: Path, device: str) -> None:
    from transformers import AutoModelForCausalLM, Qwen3Config

    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128}
    config = Qwen3Config(num_attention_heads=16, num_key_value_heads=8, vocab_size=151_936, **sizes)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


if __name__ == "__main__":
    name, folder, data = sys.argv[1], Path(sys.argv[2]), Path(os.environ["OMNI_SERVE_REFERENCE_DATA"], "models")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "yue2":
        yue2.write_full_size(folder, data / "yue2", device)
    elif name == "chat":
        write_chat(folder, data / "qwen3-tts/tokenizer", device)
    else:
        checkpoints.write_full_size(folder, data / "qwen3-tts", name, device)
