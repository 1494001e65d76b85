"""A chat stage for a checkpoint whose config and tokenizer vLLM could read only by running the checkpoint's code."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers import Qwen2Tokenizer

from omni_serve.errors import StartupError
from omni_serve.models.chat.adapter import context_length
from omni_serve.models.chat.writer import Writer
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.launch import WORKER_FOLDER_VARIABLE

_ARCHITECTURE = "OmniServeThinker"


class QwenTokenizer:
    """A checkpoint's vocabulary and added tokens, as a plain Qwen2 tokenizer, whatever class the checkpoint names."""

    def __init__(self, folder: Path, chat_template: str) -> None:
        self._folder = folder
        try:
            # Unless told, transformers may suspect a large vocabulary of being Mistral's, and warn that its pattern is
            # wrong. The answer is saved with the tokenizer, so vLLM's copy has it too.
            self._tokenizer = Qwen2Tokenizer.from_pretrained(
                folder, chat_template=chat_template, fix_mistral_regex=False
            )
        except Exception as error:  # The library's errors have no narrower base class.
            raise StartupError(f"Cannot read the tokenizer in {folder}: {error}. Is the download complete?") from None
        for names_code in ("auto_map", "processor_class"):
            self._tokenizer.init_kwargs.pop(names_code, None)

    def id_of(self, token: str) -> int:
        token_id = self._tokenizer.backend_tokenizer.token_to_id(token)
        if token_id is None:
            raise StartupError(f"The tokenizer in {self._folder} lacks {token}. Is the download complete?")
        return token_id

    def hide_from(self, first_id: int) -> None:
        """Marks the added tokens from that id on as special, so that they never appear in a reply's text."""
        added = self._tokenizer.get_added_vocab()
        self._tokenizer.add_tokens([token for token, id_ in added.items() if id_ >= first_id], special_tokens=True)

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


class RemoteCodeWriter(Writer):
    """vLLM reads the weights from the checkpoint, and all else from a temporary folder that this writes."""

    def __init__(
        self,
        stage: TextStage,
        *,
        model_class: str,
        config: dict[str, Any],
        tokenizer: QwenTokenizer,
        end_tokens: tuple[str, ...],
    ) -> None:
        """`model_class` is `module:Class`. `config` must have a `model_type` that transformers knows."""
        super().__init__(stage)
        self._model_class = model_class
        self._vllm_folder = tempfile.TemporaryDirectory(dir=os.environ.get(WORKER_FOLDER_VARIABLE))
        folder = Path(self._vllm_folder.name)
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [_ARCHITECTURE]}))
        end_ids = [tokenizer.id_of(token) for token in end_tokens]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
        tokenizer.save(folder)

    def engine_arguments(self) -> dict[str, Any]:
        return {
            "max_model_len": context_length(self._folder, self._stage),
            "hf_config_path": self._vllm_folder.name,
            "tokenizer": self._vllm_folder.name,
            "model_class_overrides": {_ARCHITECTURE: self._model_class},
            "content_format": "openai",
            "skip_mm_profiling": True,
            "prefill_graphs": True,
        }
