"""Runs a stack of decoder layers over a padded batch, on its real tokens alone."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tenon
from tenon.transformers import _graphs, _padding
from tenon.transformers._architectures import ATTENTIONS, MLPS, mlp_name
from tenon.transformers._blocks import Attention, Mlp, Norm
from tenon.transformers._graphs import Graphs, Tokens
from tenon.transformers._pages import PAGE, Pool, Sequences, slots_of
from tenon.transformers._step import Batch, Step
from tenon.transformers._weights import mark_shared


class _Layer(NamedTuple):
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp


def _layer_for(layer: Any, index: int, like: Tensor) -> _Layer:
    mlp = getattr(layer, mlp_name(layer))
    return _Layer(
        Norm(layer.input_layernorm),
        ATTENTIONS[type(layer.self_attn)](layer.self_attn, index, like),
        Norm(layer.post_attention_layernorm),
        MLPS[type(mlp)](mlp, like),
    )


def _no_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The layers run in the model's own type."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


class Decoder:
    """The layers and final norm of one model, with its cache pages and graphs.

    It takes over the `pool` of the model's last decoder if that still fits, so that filled caches go on.
    """

    def __init__(self, stack: Any, fp8_cache: bool, pool: Pool | None) -> None:
        weight = stack.norm.weight.detach()
        mark_shared(stack.layers)
        self._layers = [_layer_for(layer, index, weight) for index, layer in enumerate(stack.layers)]
        self._final_norm = Norm(stack.norm)
        self._rotary = stack.rotary_emb
        self._rotary_adapts = "dynamic" in self._rotary.rope_type or self._rotary.rope_type == "longrope"
        self.width, self.dtype, self.device = weight.shape[0], weight.dtype, weight.device
        # An fp8 cache is kept as bytes, which PyTorch can index on any device.
        self._element = weight.new_empty(0, dtype=torch.uint8 if fp8_cache else self.dtype)
        shapes = [layer.attention.cache_shapes for layer in self._layers]
        needed = shapes, self._element.dtype, self.device
        if pool is None or (pool.shapes, pool.dtype, pool.device) != needed:
            pool = Pool(shapes, self._element)
        self.pool = pool
        self._graphs: dict[int, Graphs] = {}  # By depth

    @torch.inference_mode()
    def start(self, batch: int, depth: int, cached: bool) -> Sequences:
        """Return empty sequences for the first `depth` layers. Unless `cached`, they serve only one run."""
        pool = self.pool if cached else Pool(self.pool.shapes, self._element, transient=True)
        return Sequences(pool, batch, depth)

    def run(
        self, hidden: Tensor, mask: Tensor | None, positions: Tensor, sequences: Sequences, every_layer: bool
    ) -> list[Tensor]:
        """Append the columns hidden [B, C, width] to `sequences`, and return the normed output in a list.

        `mask` [B, columns + C] is zero at padding, and `positions` is [B or 1, C]. With `every_layer`, the
        list begins with the input of each layer.
        """
        if sequences.alarm is not None:
            sequences.alarm.check()
        sequences.masked |= mask is not None
        with self.pool.turn():
            with torch.inference_mode(), _no_autocast(self.device):
                if hidden.shape[1] == 1 and sequences.columns and not every_layer:
                    states = [self._append_one(hidden, mask, positions, sequences)]
                else:
                    states = self._append_many(hidden, mask, positions, sequences, every_layer)
            return [state.clone() for state in states]  # Ordinary tensors, which no replay overwrites.

    def _append_one(
        self, hidden: Tensor, mask: Tensor | None, positions: Tensor, sequences: Sequences
    ) -> Tensor:
        """A decode step. The host reads nothing from a GPU."""
        batch, waits = sequences.batch, _padding.reading_waits(self.device)
        if sequences.masked and not waits:
            _padding.check_past(mask, sequences.past_counts)
        real = hidden.new_ones((batch, 1), dtype=torch.bool) if mask is None else mask[:, -1:]
        sequences.reserve(1)
        angles = self._angles(positions.expand(batch, 1))
        tokens = Tokens(hidden[:, 0], angles, real, sequences.counts[sequences.columns])
        output, counts = self._decode_by_graph(sequences, tokens)
        if sequences.masked and waits:
            sequences.alarm = sequences.alarm or _padding.Alarm(self.device)
            sequences.alarm.guard(output, mask, sequences.past_counts)
        sequences.commit(counts)
        return output

    def _decode_by_graph(self, sequences: Sequences, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Run `_decode`, as a graph where that can be done."""
        decode = functools.partial(self._decode, sequences)
        if not _graphs.usable(self.device):
            return decode(tokens._replace(hidden=tokens.hidden.clone()), sequences.block_table)
        if sequences.depth not in self._graphs:
            self._graphs[sequences.depth] = Graphs(self.pool)
        return self._graphs[sequences.depth].run(decode, tokens, sequences.block_table)

    def _decode(self, sequences: Sequences, tokens: Tokens, block_table: Tensor) -> tuple[Tensor, Tensor]:
        """The part of a decode step that a graph holds. Return the output [B, 1, width] and counts [1, B]."""
        real, offsets = tokens.real.bool(), tokens.counts[:, None]
        slots = slots_of(block_table.gather(1, offsets // PAGE), offsets)
        slots = slots.masked_fill_(~real, -1).view(-1)
        counts = (offsets + real).view(-1)
        batch = Batch(block_table, counts.int())
        step = Step(tokens.hidden, self._rotation(tokens.angles), tokens.counts, slots, batch)
        return self._run_layers(step, sequences, every_layer=False)[0][:, None], counts[None]

    def _append_many(
        self, hidden: Tensor, mask: Tensor | None, positions: Tensor, sequences: Sequences, every_layer: bool
    ) -> list[Tensor]:
        """A prefill step. The host reads the mask, and packs the real tokens."""
        batch, columns, width = hidden.shape
        if mask is None:
            real = torch.ones((batch, columns), dtype=torch.bool, device="cpu")
        else:
            mask = mask.cpu()
            real = mask[:, -columns:].bool()
        if sequences.masked:
            _padding.check_past(mask, sequences.past_counts)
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
        states = self._run_layers(step, sequences, every_layer)
        sequences.commit(counts.T, lengths)
        if len(packed) < batch * columns:
            states = [x.new_zeros((batch * columns, width)).index_copy_(0, packed, x) for x in states]
        return [state.view(batch, columns, width) for state in states]

    def _run_layers(self, step: Step, sequences: Sequences, every_layer: bool) -> list[Tensor]:
        update = None
        states = []
        for (attention_norm, attention, mlp_norm, mlp), cache in zip(
            self._layers[: sequences.depth], sequences.pool.layers, strict=False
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
