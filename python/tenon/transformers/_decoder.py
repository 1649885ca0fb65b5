"""Runs a stack of decoder layers over a padded batch, on its real tokens alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon.transformers import _graphs
from tenon.transformers._architectures import ATTENTIONS, MLPS, mlp_name
from tenon.transformers._blocks import Attention, Mlp, Norm
from tenon.transformers._graphs import Graphs, Tokens
from tenon.transformers._pages import PAGE, Pool, Sequences, slots_of
from tenon.transformers._step import Batch, Step


class _Layer(NamedTuple):
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp


def _layer_for(layer: Any, like: Tensor) -> _Layer:
    mlp = getattr(layer, mlp_name(layer))
    return _Layer(
        Norm(layer.input_layernorm),
        ATTENTIONS[type(layer.self_attn)](layer.self_attn, like),
        Norm(layer.post_attention_layernorm),
        MLPS[type(mlp)](mlp, like),
    )


class Decoder:
    """The layers and final norm of one model, with its cache pages and graphs."""

    def __init__(self, stack: Any, fp8_cache: bool) -> None:
        weight = stack.norm.weight.detach()
        self._layers = [_layer_for(layer, weight) for layer in stack.layers[: stack.config.num_hidden_layers]]
        self._final_norm = Norm(stack.norm)
        self._rotary = stack.rotary_emb
        self._rotary_adapts = "dynamic" in self._rotary.rope_type or self._rotary.rope_type == "longrope"
        self.width, self.dtype, self.device = weight.shape[0], weight.dtype, weight.device
        # An fp8 cache is kept as bytes, which PyTorch can index on any device.
        element = weight.new_empty(0, dtype=torch.uint8 if fp8_cache else self.dtype)
        self.pool = Pool([layer.attention.cache_shapes for layer in self._layers], like=element)
        self._graphs = Graphs(self.pool)

    def run(
        self, hidden: Tensor, mask: Tensor | None, positions: Tensor, sequences: Sequences, every_layer: bool
    ) -> list[Tensor]:
        """Append the columns hidden [B, C, width] to `sequences`, and return the normed output in a list.

        `mask` [B, columns + C] is zero at padding, and `positions` is [B or 1, C]. With `every_layer`, the
        list begins with the input of each layer.
        """
        with self.pool.lock:
            with torch.inference_mode():
                if hidden.shape[1] == 1 and sequences.columns and not every_layer:
                    states = [self._append_one(hidden, mask, positions, sequences)]
                else:
                    states = self._append_many(hidden, mask, positions, sequences, every_layer)
            return [state.clone() for state in states]  # Ordinary tensors, which no replay overwrites.

    def _append_one(
        self, hidden: Tensor, mask: Tensor | None, positions: Tensor, sequences: Sequences
    ) -> Tensor:
        """A decode step. The host reads nothing from a GPU."""
        batch = sequences.batch
        if mask is None:
            real = hidden.new_ones((batch, 1), dtype=torch.bool)
        else:
            real = mask[:, -1:]
            if mask.is_cpu:
                _check_past(mask, sequences)
        sequences.reserve(1)
        angles = self._angles(positions.expand(batch, 1))
        tokens = Tokens(hidden[:, 0], angles, real, sequences.counts[sequences.columns])
        if _graphs.usable(self.device):
            output, counts = self._graphs.run(self._decode, tokens, sequences.block_table)
        else:
            output, counts = self._decode(
                tokens._replace(hidden=tokens.hidden.clone()), sequences.block_table
            )
        sequences.commit(counts)
        return output

    def _decode(self, tokens: Tokens, block_table: Tensor) -> tuple[Tensor, Tensor]:
        """The part of a decode step that a graph holds. Return the output [B, 1, width] and counts [1, B]."""
        real, offsets = tokens.real.bool(), tokens.counts[:, None]
        slots = slots_of(block_table.gather(1, offsets // PAGE), offsets)
        slots = slots.masked_fill_(~real, -1).view(-1)
        counts = (offsets + real).view(-1)
        batch = Batch(block_table, counts.int())
        step = Step(tokens.hidden, self._rotation(tokens.angles), tokens.counts, slots, batch)
        return self._run_layers(step, every_layer=False)[0][:, None], counts[None]

    def _append_many(
        self, hidden: Tensor, mask: Tensor | None, positions: Tensor, sequences: Sequences, every_layer: bool
    ) -> list[Tensor]:
        """A prefill step. The host reads the mask, and packs the real tokens."""
        batch, columns, width = hidden.shape
        if mask is None:
            real = torch.ones((batch, columns), dtype=torch.bool, device="cpu")
        else:
            mask = mask.cpu()
            _check_past(mask, sequences)
            real = mask[:, -columns:].bool()
        counts = sequences.counts[sequences.columns, :, None].cpu() + real.cumsum(1)
        lengths = counts[:, -1].tolist()
        sequences.reserve(columns, lengths)

        device = self.device
        query_lens = real.sum(1)
        cu_seqlens_q = torch.nn.functional.pad(query_lens.cumsum(0), (1, 0)).to(device, torch.int32)
        packed = real.flatten().nonzero()[:, 0].to(device)
        counts = counts.to(device)
        offsets = counts.flatten()[packed] - 1
        kv_lens = counts[:, -1].to(torch.int32).contiguous()
        step = Step(
            hidden.reshape(-1, width)[packed],
            self._rotation(self._angles(positions.expand(batch, columns))[packed]),
            offsets,
            slots_of(sequences.block_table[packed // columns, offsets // PAGE], offsets),
            Batch(sequences.block_table, kv_lens, cu_seqlens_q, int(query_lens.max())),
            [range(length - new, length) for length, new in zip(lengths, query_lens.tolist(), strict=True)],
        )
        states = self._run_layers(step, every_layer)
        sequences.commit(counts.T, lengths)
        if len(packed) < batch * columns:
            states = [x.new_zeros((batch * columns, width)).index_copy_(0, packed, x) for x in states]
        return [state.view(batch, columns, width) for state in states]

    def _run_layers(self, step: Step, every_layer: bool) -> list[Tensor]:
        update = None
        states = []
        for (attention_norm, attention, mlp_norm, mlp), cache in zip(
            self._layers, self.pool.layers, strict=True
        ):
            x = attention_norm.for_linear(update, step, attention.scheme)
            if every_layer:
                states.append(step.hidden.clone())
            x = mlp_norm.for_linear(attention(x, step, cache), step, mlp.scheme)
            update = mlp(x, step)
        return [*states, self._final_norm(update, step)]

    def _angles(self, positions: Tensor) -> Tensor:
        """Return RoPE's angles [B * C, pairs] from the model's own frequencies, whatever scaled them."""
        if self._rotary_adapts:  # These types choose their frequencies by the largest position, on the host.
            self._rotary(positions.new_empty(0, dtype=torch.float32), positions.max().view(1, 1))
        frequencies: Tensor = self._rotary.inv_freq.to(self.device, torch.float32)
        return positions.reshape(-1, 1) * frequencies

    def _rotation(self, angles: Tensor) -> tenon.Rotation:
        """Return tables with a row for each token: no position is too large, and no table has to grow."""
        cos, sin = angles.cos(), angles.sin()
        if (scale := self._rotary.attention_scaling) != 1:
            cos, sin = cos * scale, sin * scale
        return tenon.Rotation(torch.arange(angles.shape[0], device=self.device), cos, sin)


def _check_past(mask: Tensor, sequences: Sequences) -> None:
    """Padding was never stored and stored tokens cannot be hidden, so the mask must repeat its past."""
    columns = sequences.columns
    if not torch.equal(mask[:, :columns].bool().cumsum(1), sequences.counts[1 : columns + 1].T.cpu()):
        raise ValueError(
            f"forward: attention_mask changes in the {columns} columns already cached, "
            "expected the values that they were cached with"
        )
