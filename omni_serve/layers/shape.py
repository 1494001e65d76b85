"""The sizes of a transformer, under the names that checkpoints' configs use."""

import msgspec


class TransformerShape(msgspec.Struct, frozen=True, kw_only=True):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_theta: float
    rms_norm_eps: float = 1e-6

    @property
    def cached_per_token(self) -> int:
        """Numbers in the KV cache."""
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim

    def plain(self) -> "TransformerShape":
        """Without what a subclass adds."""
        return TransformerShape(**{name: getattr(self, name) for name in TransformerShape.__struct_fields__})
