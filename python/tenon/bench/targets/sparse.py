"""DeepSeek-V3.2's indexer, and attention over the 2,048 keys that it chooses, in shuffled pages of 64."""

import functools
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenon import reference
from tenon._testing.call import Call
from tenon._testing.models import DEEPSEEK_V3_2, LATENT, ROPE
from tenon._testing.sparse import Winners, select_keys_call, sparse_mla_call
from tenon.bench import peers
from tenon.bench.check import TOLERANCE, Check, judge_rows, require, sample
from tenon.bench.draw import into_out, log_uniform, own_fp8
from tenon.bench.target import Cases, Grid, Peer, Ratios, Run, Work
from tenon.reference._sparse import read_index_cache, read_latent_cache

PAGE = 64


class Attention(NamedTuple):
    """Each token chooses half of its sequence's keys."""

    batch: int
    heads: int
    scaled: bool
    k: int = DEEPSEEK_V3_2.indexer.top_k

    def __str__(self) -> str:
        return f"{self.batch} x {self.k}, {self.heads}, {'656 bytes' if self.scaled else 'bf16'}"

    def work(self) -> Work:
        row, rows = LATENT + ROPE, self.batch * self.heads
        read = self.batch * self.k * (4 + (656 if self.scaled else 2 * row)) + 2 * rows * row
        return Work(read, 2 * rows * LATENT, 2 * rows * self.k * (row + LATENT))

    def build(self) -> Call:
        settings: dict[str, Any] = {"k": self.k, "heads": self.heads, "scaled": self.scaled}
        return into_out(
            sparse_mla_call(own_fp8, [2 * self.k] * self.batch, page=PAGE, table=False, q_std=1.0, **settings)
        )

    def judge(self, call: Call, thorough: bool) -> Check:
        return judge_rows(call, thorough, "q_latent", "q_rope", "indices")


def _joined(call: Call) -> Tensor:
    return torch.cat([call["q_latent"], call["q_rope"]], -1)


def _flash_mla(call: Call) -> Run:
    """It takes 64 or 128 heads. Neither the padding is timed, nor the plan that its first call makes."""
    q, flash = _joined(call), peers.flash_mla()
    heads = q.shape[1]
    padded = torch.nn.functional.pad(q, (0, 0, 0, -heads % 64))[:, None]
    attend = functools.partial(
        flash.flash_mla_with_kvcache,
        *(
            padded,
            call["cache"].view(torch.uint8).unsqueeze(2),
            None,
            None,
            LATENT,
            flash.get_mla_metadata()[0],
        ),
        softmax_scale=call["scale"],
        is_fp8_kvcache=True,
        indices=call["indices"][:, None],
    )
    attend()
    return lambda: attend()[0][:, 0, :heads]


def _flash_attention(call: Call) -> Run:
    """The indices are its table, of pages of 1."""
    indices, (latent, rope) = (
        call["indices"],
        call["cache"].view(-1, 1, 1, LATENT + ROPE).split([LATENT, ROPE], -1),
    )
    starts = torch.arange(len(indices) + 1, dtype=torch.int32, device=indices.device)
    return functools.partial(
        peers.vllm_flash_attention().flash_attn_varlen_func,
        *(call["q_rope"], rope, latent, 1, starts, indices.shape[1]),
        seqused_k=torch.full_like(starts[1:], indices.shape[1]),
        q_v=call["q_latent"],
        softmax_scale=call["scale"],
        causal=True,
        block_table=indices,
        fa_version=3,
    )


def _eager_attention(call: Call) -> Run:
    q, indices = _joined(call), call["indices"].long()

    def run() -> Any:
        rows = read_latent_cache(call["cache"], indices.flatten()).float().unflatten(0, indices.shape)
        return ((call["scale"] * q.float() @ rows.mT).softmax(-1) @ rows[..., :LATENT]).to(q.dtype)

    return run


class Indexer(NamedTuple):
    """A prompt's keys are packed, as its peer needs them."""

    batch: int
    queries: int
    keys: int
    heads: int = DEEPSEEK_V3_2.indexer.heads
    k: int = DEEPSEEK_V3_2.indexer.top_k

    def __str__(self) -> str:
        return f"{self.batch} x {self.queries}:{self.keys}, {self.heads}"

    def work(self) -> Work:
        tokens = self.batch * self.queries
        pairs = tokens * (self.keys - (self.queries - 1) // 2)
        return Work(
            132 * (self.batch * self.keys + tokens * self.heads),
            4 * tokens * self.k,
            256 * pairs * self.heads,
        )

    def build(self) -> Call:
        settings: dict[str, Any] = {
            "kv_lens": [self.keys] * self.batch,
            "q_lens": self.queries,
            "heads": self.heads,
        }
        page = PAGE if self.queries <= 2 else None
        return into_out(select_keys_call(own_fp8, self.k, page=page, spare_pages=0, **settings))

    def judge(self, call: Call, thorough: bool) -> Check:
        """Peers list their keys in any order."""
        tokens, keys, starts = sample(len(call["q"])), call["keys"], call["starts"]
        if keys.block_table is not None:
            keys = keys._replace(block_table=keys.block_table[[token // self.queries for token in tokens]])
        inputs = (
            call["q"].view(torch.uint8)[tokens].view(call["q"].dtype),
            call["weights"][tokens],
            keys,
            call["ends"][tokens],
        )
        logits = reference.index_logits(*inputs, starts=None if starts is None else starts[tokens])

        def check(out: Tensor, slack: float) -> None:
            chosen = out[tokens].masked_fill(out[tokens] < 0, self.keys).sort().values
            chosen = chosen.masked_fill(chosen == self.keys, -1)
            require(
                "out",
                Winners(chosen, logits, slack * TOLERANCE / 4 * logits.square().nanmean(1).sqrt()),
                chosen,
            )

        return check


def _deep_gemm(call: Call) -> Run:
    """Its schedule is made once and not timed."""
    q, weights, keys, ends, k, starts, out = (
        call[name] for name in ("q", "weights", "keys", "ends", "k", "starts", "out")
    )
    indexer, lengths = peers.vllm_indexer(), ends if starts is None else ends - starts
    longest, sms = int(lengths.max()), indexer.prepare(q.device)
    if keys.block_table is None:

        def prefill() -> Any:
            logits = indexer.packed_logits(
                (q, None), (keys.codes, keys.scales), weights, starts, ends, longest
            )
            indexer.top_k.forward_prefill(logits, None, lengths, out, k)
            return out

        return prefill

    table, cache = keys.block_table.contiguous(), keys.codes.view(torch.uint8).unsqueeze(2)
    q, ends = q.unflatten(0, (len(table), -1)), ends.view(len(table), -1)
    schedule = indexer.schedule(ends, PAGE, sms)

    def decode() -> Any:
        logits = indexer.paged_logits((q, None), cache, weights, ends, table, schedule, table.shape[1] * PAGE)
        indexer.top_k(logits, ends, q.shape[1], out, k, longest)
        return out

    return decode


def _eager_indexer(call: Call) -> Run:
    """For tokens that see at least k keys."""
    q, weights, keys, ends, k = (call[name] for name in ("q", "weights", "keys", "ends", "k"))

    def run() -> Any:
        if keys.block_table is None:
            rows = (keys.codes.float() * keys.scales[:, None])[None]
        else:
            slots = keys.block_table[..., None].long() * PAGE + torch.arange(PAGE)
            rows = read_index_cache(keys.codes, slots.flatten()).float().view(len(slots), -1, 128)
        products = q.float().view(len(rows), -1, 128) @ rows.mT
        logits = (weights[:, None] @ products.view(*weights.shape, -1).relu())[:, 0]
        return (
            logits.masked_fill(torch.arange(logits.shape[1]) >= ends[:, None], -torch.inf)
            .topk(k)
            .indices.int()
        )

    return run


def _attention_shape(random: Random) -> Attention:
    return Attention(log_uniform(random, 1, 128), random.choice([8, 16, 32, 64, 128]), random.random() < 0.5)


def _indexer_shape(random: Random) -> Indexer:
    batch = log_uniform(random, 1, 64)
    return Indexer(
        batch,
        random.choice([1, 2]),
        log_uniform(random, 4096, 2**19 // max(batch, 4)),
        random.choice([32, 64]),
    )


_SIZES = [(1, 16), (8, 16), (64, 16), (8, 8), (32, 32), (8, 64), (1, 128), (32, 128)]
_ATTENTION_PEERS = [
    Peer("FlashMLA", _flash_mla, peers.flash_mla, takes=lambda shape: shape.scaled),
    Peer(
        "FlashAttention-3", _flash_attention, peers.vllm_flash_attention, takes=lambda shape: not shape.scaled
    ),
]
_INDEXERS = [
    *(Indexer(batch, 1, keys) for batch, keys in [(1, 8192), (1, 131072), (8, 8192), (8, 65536), (64, 8192)]),
    Indexer(16, 2, 16384, 32),
    Indexer(1, 2048, 8192),
    Indexer(1, 512, 65536),
]

GRIDS = [
    Grid(
        "sparse-mla",
        "tokens x chosen keys, heads, cache",
        gpu=Cases(
            [Attention(*size, scaled) for scaled in (True, False) for size in _SIZES],
            _attention_shape,
            _ATTENTION_PEERS,
        ),
        cpu=Cases(
            [Attention(batch, 4, scaled, 64) for scaled in (True, False) for batch in (1, 3)],
            lambda random: _attention_shape(random)._replace(batch=2, k=log_uniform(random, 16, 128)),
            [Peer("PyTorch eager", _eager_attention)],
        ),
        floor=Ratios(1.35, 0.9),
        goal=Ratios(1.8, 1.05),
    ),
    Grid(
        "indexer",
        "logits and the top 2,048, batch x queries:keys, heads",
        gpu=Cases(
            _INDEXERS,
            _indexer_shape,
            [Peer("DeepGEMM and vLLM's top-k", _deep_gemm, peers.vllm_indexer, compiles=True)],
        ),
        cpu=Cases(
            [
                Indexer(1, 1, 500, 8, 64),
                Indexer(3, 1, 200, 8, 64),
                Indexer(2, 2, 128, 8, 64),
                Indexer(1, 9, 300, 8, 64),
            ],
            lambda random: Indexer(random.randint(1, 3), 1, log_uniform(random, 65, 400), 4, 64),
            [Peer("PyTorch eager", _eager_indexer)],
        ),
        floor=Ratios(1.1, 0.9),
        goal=Ratios(1.5, 1.0),
    ),
]
