"""Rewrites `expected/` by running the official `qwen-tts` package on the tiny checkpoints.

    python tests/oracle/make_expected.py [ENVIRONMENT]

That package needs transformers 4, so this first installs it in a virtual environment of its own.
"""

import importlib.machinery
import os
import subprocess
import sys
import tempfile
import types
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REQUIREMENTS = ["torch==2.13.0", "transformers==4.57.3", "librosa", "soundfile", "einops"]


def run_in_environment(environment):
    python = environment / "bin/python"
    if not python.exists():
        venv.create(environment, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "qwen-tts==0.1.1"], check=True)
    subprocess.run([python, __file__, "--inside"], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})


def stub_unused_imports():
    """Only the 25 Hz model uses these, but the package imports them all."""
    import transformers  # noqa: F401  It must look for the real ones first.

    for name in ("sox", "onnxruntime", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__spec__ = importlib.machinery.ModuleSpec(name, None)


def write_listings(folder, task):
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration
    from qwen_tts.core.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2 import (
        Qwen3TTSTokenizerV2Config,
        Qwen3TTSTokenizerV2Model,
    )

    from tests.support.checkpoints import EXPECTED, write_configs

    write_configs(folder, task)
    modules = {
        task: Qwen3TTSForConditionalGeneration(Qwen3TTSConfig.from_pretrained(folder)),
        "codec": Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config.from_pretrained(folder / "speech_tokenizer")),
    }
    for name, module in modules.items():
        rows = [f"{key}\t{','.join(map(str, value.shape))}\n" for key, value in sorted(module.state_dict().items())]
        (EXPECTED / f"{name}.tsv").write_text("name\tshape\n" + "".join(rows))


def speak(tts, case, folder):
    """The official codes and waveform."""
    body, generate, codes = case.body(), tts.model.generate, []

    def recording(**arguments):  # The public methods return only audio.
        result = generate(**arguments)
        codes.extend(result[0])
        return result

    arguments = {
        "text": body["input"],
        "language": body.get("language"),
        "max_new_tokens": case.frames + 1,  # It returns one frame fewer than it is asked for.
        "do_sample": False,
        "subtalker_dosample": False,
        "repetition_penalty": case.penalty,
    } | {key: body[key] for key in ("non_streaming_mode", "ref_text", "x_vector_only_mode") if key in body}
    tts.model.generate = recording
    if case.task == "base":
        (folder / "clip.wav").write_bytes(case.clip.wav())
        (wave,), _ = tts.generate_voice_clone(ref_audio=str(folder / "clip.wav"), **arguments)
    elif case.task == "voice_design":
        (wave,), _ = tts.generate_voice_design(instruct=body.get("instructions", ""), **arguments)
    else:
        (wave,), _ = tts.generate_custom_voice(speaker=body["voice"], instruct=body.get("instructions"), **arguments)
    tts.model.generate = generate
    return codes[0], wave


def write_expected():
    stub_unused_imports()
    import numpy as np
    import torch
    from qwen_tts import Qwen3TTSModel

    from tests.oracle.cases import CASES, LONG, LONG_CLIP, LONG_STRIDE
    from tests.support.checkpoints import EXPECTED, VARIANTS, write_tiny

    arrays = {}
    for task in VARIANTS:
        with tempfile.TemporaryDirectory() as name, torch.no_grad():
            folder = Path(name)
            write_listings(folder, task)
            tts = Qwen3TTSModel.from_pretrained(str(write_tiny(folder, task)), dtype=torch.float32)
            for case in (case for case in [*CASES, LONG_CLIP, LONG] if case.task == task):
                codes, wave = speak(tts, case, folder)
                # Its cut after a reference is a float ratio that can come one sample early.
                wave = wave[-1920 * len(codes) :]
                if case is LONG:
                    wave = tts.model.speech_tokenizer.model.decoder(codes.T[None])[0, 0, ::LONG_STRIDE].numpy()
                arrays[f"{case.name}.codes"] = codes.numpy().astype(np.int16)
                arrays[f"{case.name}.wave"] = (wave * 32767).round().astype(np.int16)
                print(
                    f"{case.name}: {len(codes)} frames, {len(codes[:, 0].unique())} first codes, RMS {wave.std():.2f}"
                )
    np.savez_compressed(EXPECTED / "speech.npz", **arrays)


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        write_expected()
    else:
        run_in_environment(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="qwen-tts-")))
