"""Builds a decoder from a checkpoint: fuses its projections, and keeps only this rank's share of them."""

from pathlib import Path

import torch

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.reference.decoder import pack
from kvrelay.shared.models.config import ModelConfig
from kvrelay.shared.models.decoder import Decoder, Layer, Projection, Shard
from kvrelay.shared.models.weights.checkpoint import Checkpoint, DummyCheckpoint


def load_decoder(
    folder: Path,
    config: ModelConfig,
    *,
    device: torch.device,
    dtype: torch.dtype,
    dummy: bool = False,
    shard: Shard = Shard(),  # noqa: B008 (it is frozen)
) -> Decoder:
    if config.num_kv_heads % shard.size:
        raise StartupError(f"the model's {config.num_kv_heads} KV heads cannot be divided among {shard.size} ranks")
    checkpoint = DummyCheckpoint(config, device, dtype) if dummy else Checkpoint(Path(folder))
    loader = _Loader(checkpoint, config, device, dtype, shard)
    try:
        embedding = loader.vocabulary("embed_tokens")
        decoder = Decoder(
            config,
            shard,
            embedding=embedding,
            layers=[loader.layer(index) for index in range(config.num_layers)],
            final_norm=loader.norm("norm", config.hidden_size),
            head=loader.head(embedding) if shard.rank == 0 else None,
        )
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the model's weights do not fit in the free memory of {device}") from error
    checkpoint.check_all_read()
    return decoder


class _Loader:
    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, device: torch.device, dtype: torch.dtype, shard: Shard
    ) -> None:
        self._checkpoint, self._config, self._shard = checkpoint, config, shard
        self._device, self._dtype = device, dtype

    def layer(self, index: int) -> Layer:
        config, prefix = self._config, f"layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        # The checkpoint's `post_attention_layernorm` comes before the MLP, except in families with output norms.
        after_attention = self.norm(f"{prefix}.post_attention_layernorm", hidden)
        outputs, heads = config.output_norms, config.qk_norm
        return Layer(
            index=index,
            attention_norm=self.norm(f"{prefix}.input_layernorm", hidden),
            qkv=self._by_outputs(qkv, config.qkv_bias),
            q_norm=self.norm(f"{attention}.q_norm", config.head_dim) if heads else None,
            k_norm=self.norm(f"{attention}.k_norm", config.head_dim) if heads else None,
            out=self._by_inputs(f"{attention}.o_proj", q, config.out_bias),
            attention_output_norm=after_attention if outputs else None,
            mlp_norm=self.norm(f"{prefix}.pre_feedforward_layernorm", hidden) if outputs else after_attention,
            gate_up=self._by_outputs({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, config.mlp_bias),
            down=self._by_inputs(f"{mlp}.down_proj", inner, config.mlp_bias),
            mlp_output_norm=self.norm(f"{prefix}.post_feedforward_layernorm", hidden) if outputs else None,
            kv_scales=(self._kv_scale(attention, "k"), self._kv_scale(attention, "v")),
        )

    def norm(self, name: str, size: int) -> torch.Tensor:
        """In float32, since adding the offset in half precision would round the weight away."""
        return self._checkpoint.read(f"{name}.weight", (size,)).to(self._device).float() + self._config.norm_offset

    def vocabulary(self, name: str) -> torch.Tensor:
        return self._place(self._checkpoint.read(f"{name}.weight", (self._config.vocab_size, self._config.hidden_size)))

    def head(self, embedding: torch.Tensor) -> torch.Tensor | None:
        if "lm_head.weight" not in self._checkpoint:
            return embedding if self._config.tied_embeddings else None
        head = self.vocabulary("lm_head")
        return embedding if self._config.tied_embeddings and torch.equal(head, embedding) else head

    def _by_outputs(self, widths: dict[str, int], bias: bool) -> Projection:
        """Projections of the hidden state, stacked. A rank has some of the outputs of each."""

        def stack(suffix: str, *columns: int) -> torch.Tensor:
            parts = [
                self._checkpoint.read(f"{name}.{suffix}", (width, *columns), (self._shard.part(width),))
                for name, width in widths.items()
            ]
            return torch.cat([part.to(self._device, self._dtype) for part in parts])

        return Projection(pack(stack("weight", self._config.hidden_size)), stack("bias") if bias else None)

    def _by_inputs(self, name: str, width: int, bias: bool) -> Projection:
        """A projection back to the hidden size. A rank has some of its inputs, and the ranks' results are summed."""
        hidden = self._config.hidden_size
        weight = self._checkpoint.read(f"{name}.weight", (hidden, width), (slice(None), self._shard.part(width)))
        offsets = self._place(self._checkpoint.read(f"{name}.bias", (hidden,))) if bias else None
        return Projection(pack(self._place(weight)), offsets if self._shard.rank == 0 else None)

    def _kv_scale(self, attention: str, which: str) -> float:
        names = (f"{attention}.{which}_scale", f"{attention}.kv_scale")
        return next((self._checkpoint.read_scale(name) for name in names if name in self._checkpoint), 1.0)

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        """Always a copy: a view of the mapped file would change, or fault, if the file were overwritten."""
        return tensor.to(self._device, self._dtype, copy=True).contiguous()
