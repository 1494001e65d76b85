"""The tokenizer that MiniCPM-o and Step-Audio 2 hand to vLLM."""

import json
import logging

from transformers import AutoTokenizer

from omni_serve.models.chat.remote_code import QwenTokenizer
from tests.support import step_audio2


def test_a_vocabulary_of_full_size_is_not_taken_for_mistrals(tmp_path, caplog, monkeypatch):
    """transformers looks only at one of over 100,000 tokens, whose config.json says too little to clear it."""
    (checkpoint := tmp_path / "checkpoint").mkdir()
    (copy := tmp_path / "copy").mkdir()
    step_audio2.write_configs(checkpoint)
    words = json.loads((checkpoint / "vocab.json").read_text())
    more = {f"word{id_}": id_ for id_ in range(len(step_audio2.TOKENS), 110_000)}
    (checkpoint / "vocab.json").write_text(json.dumps(words | more))
    for folder in (checkpoint, copy):
        (folder / "config.json").write_text("{}")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)

    QwenTokenizer(checkpoint, "template").save(copy)
    pre_tokenizer = AutoTokenizer.from_pretrained(copy).backend_tokenizer.pre_tokenizer

    assert "regex" not in caplog.text
    assert pre_tokenizer.pre_tokenize_str("camelCase") == [("camelCase", (0, 9))]  # Mistral's pattern would part it.
