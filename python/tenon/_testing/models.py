"""The sizes of real models' decoder layers, for benchmarks and tests. `tenon check` learns them too."""

from typing import Any, NamedTuple

LATENT, ROPE = 512, 64
"""The two parts of a row of the MLA cache, in every model here that has one."""

_KIMI_NAMES = {
    "n_routed_experts": "num_experts",
    "n_shared_experts": "num_shared_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_group": "num_expert_group",
}
_ATTENTION_INTERVAL = 4  # In a model with linear attention, every fourth layer has the ordinary kind.
_CONV_TAPS = 4


class Heads(NamedTuple):
    """The heads of attention. MLA's are those of prefill, which expands the latent."""

    query: int
    kv: int
    key_size: int = 128
    value_size: int = 128

    def __str__(self) -> str:
        value = f"/{self.value_size}" * (self.value_size != self.key_size)
        return f"{self.query}/{self.kv} x {self.key_size}{value}"


class Moe(NamedTuple):
    """Routed experts of `hidden` x `inner`, the `shared` ones beside them, and the options of `route`."""

    experts: int
    top_k: int
    hidden: int
    inner: int
    shared: int = 0
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0


class DeltaHeads(NamedTuple):
    """The heads of linear attention."""

    key: int
    value: int
    size: int = 128


class Indexer(NamedTuple):
    """Every rank has all of it."""

    heads: int
    top_k: int
    size: int = 128


class Model(NamedTuple):
    """A decoder. `inner` is the width of a dense MLP, and attention is MLA if there is a `q_rank`.

    A size is 0 if the model has no such part, or if nothing needs it.
    """

    name: str
    hidden: int = 0
    heads: Heads = Heads(0, 0)
    inner: int = 0
    moe: Moe = Moe(0, 0, 0, 0)
    q_rank: int = 0
    layers: int = 0
    vocabulary: int = 0
    delta: DeltaHeads = DeltaHeads(0, 0)
    indexer: Indexer = Indexer(0, 0)

    def rank(self, tp: int) -> "Model":
        """Return the share of one of `tp` tensor-parallel ranks."""
        return self._replace(
            name=f"{self.name} TP{tp}",
            heads=self.heads._replace(query=self.heads.query // tp, kv=-(-self.heads.kv // tp)),
            inner=self.inner // tp,
            moe=self.moe._replace(inner=self.moe.inner // tp),
            vocabulary=self.vocabulary // tp,
            delta=self.delta._replace(key=self.delta.key // tp, value=self.delta.value // tp),
        )

    def attention_weights(self) -> dict[str, tuple[int, int]]:
        """Return N and K of attention's linear layers, merged as an engine merges them."""
        heads, kv_heads, key, value = self.heads
        output = {"o": (self.hidden, heads * value)}
        if not self.q_rank:
            return {"qkv": (heads * key + kv_heads * (key + value), self.hidden)} | output
        return {
            "qkv_a": (self.q_rank + LATENT + ROPE, self.hidden),
            "q_b": (heads * key, self.q_rank),
            "kv_b": (heads * (key - ROPE + value), LATENT),
        } | output

    def weights(self) -> dict[str, tuple[int, int]]:
        """Return N and K of every linear layer of a dense decoder layer."""
        mlp = {"gate_up": (2 * self.inner, self.hidden), "down": (self.hidden, self.inner)}
        return self.attention_weights() | mlp

    def config(self) -> dict[str, Any]:
        """Return the sizes as the fields of a config: DeepSeek's with MLA, or Qwen's. Kimi's has both kinds
        of attention.
        """
        fields = self._decoder_config()
        if self.indexer.heads:
            heads, top_k, size = self.indexer
            fields |= {"index_n_heads": heads, "index_topk": top_k, "index_head_dim": size}
        if not self.delta.value:
            return fields
        if self.q_rank:
            return {_KIMI_NAMES.get(key, key): size for key, size in fields.items()} | self._kda_config()
        return fields | self._gdn_config()

    def _kda_config(self) -> dict[str, Any]:
        numbers = range(1, self.layers + 1)
        full = [number for number in numbers if number % _ATTENTION_INTERVAL == 0 or number == self.layers]
        return {
            "routed_expert_hidden_size": self.moe.hidden,
            "linear_attn_config": {
                "num_heads": self.delta.value,
                "head_dim": self.delta.size,
                "short_conv_kernel_size": _CONV_TAPS,
                "kda_layers": [number for number in numbers if number not in full],
                "full_attn_layers": full,
            },
        }

    def _gdn_config(self) -> dict[str, Any]:
        period = ["linear_attention"] * (_ATTENTION_INTERVAL - 1) + ["full_attention"]
        return {
            "layer_types": (period * self.layers)[: self.layers],
            "linear_num_key_heads": self.delta.key,
            "linear_num_value_heads": self.delta.value,
            "linear_key_head_dim": self.delta.size,
            "linear_value_head_dim": self.delta.size,
            "linear_conv_kernel_dim": _CONV_TAPS,
            "shared_expert_intermediate_size": self.moe.shared * self.moe.inner,
        }

    def _decoder_config(self) -> dict[str, Any]:
        heads, moe = self.heads, self.moe
        fields: dict[str, Any] = {
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "num_attention_heads": heads.query,
            "num_key_value_heads": heads.kv,
        }
        if self.inner:
            fields["intermediate_size"] = self.inner
        if moe.experts:
            fields |= {"moe_intermediate_size": moe.inner, "num_experts_per_tok": moe.top_k}
        if not self.q_rank:
            return (
                fields | {"head_dim": heads.key_size} | ({"num_experts": moe.experts} if moe.experts else {})
            )
        return fields | {
            "q_lora_rank": self.q_rank,
            "kv_lora_rank": LATENT,
            "qk_nope_head_dim": heads.key_size - ROPE,
            "qk_rope_head_dim": ROPE,
            "v_head_dim": heads.value_size,
            "n_routed_experts": moe.experts,
            "n_shared_experts": moe.shared,
            "n_group": moe.groups,
            "topk_group": moe.kept_groups,
            "routed_scaling_factor": moe.scale,
        }


QWEN3_8B = Model("Qwen3-8B", 4096, Heads(32, 8), 12288, layers=36, vocabulary=151936)
QWEN3_30B = Model("Qwen3-30B", 2048, Heads(32, 4), 6144, Moe(128, 8, 2048, 768), layers=48, vocabulary=151936)
QWEN3_5_35B = Model(
    "Qwen3.5-35B", 2048, Heads(16, 2, 256, 256), moe=Moe(256, 8, 2048, 512), delta=DeltaHeads(16, 32)
)
QWEN3_5_397B = Model(
    *("Qwen3.5-397B", 4096, Heads(32, 2, 256, 256)),
    moe=Moe(512, 10, 4096, 1024, shared=1),
    layers=60,
    vocabulary=248320,
    delta=DeltaHeads(16, 64),
)
LLAMA_70B = Model("Llama-70B", 8192, Heads(64, 8), 28672)
MIXTRAL = Model("Mixtral", 4096, Heads(32, 8), moe=Moe(8, 2, 4096, 14336))
GPT_OSS_20B = Model("gpt-oss-20b", 2880, Heads(64, 8, 64, 64), moe=Moe(32, 4, 2880, 2880))
MIMO = Model("MiMo", heads=Heads(64, 4, 192, 128))
DEEPSEEK_V3 = Model(
    *("DeepSeek-V3", 7168, Heads(128, 128, 192, 128), 18432),
    Moe(256, 8, 7168, 2048, shared=1, groups=8, kept_groups=4, scale=2.5),
    q_rank=1536,
    layers=61,
    vocabulary=129280,
)
DEEPSEEK_V3_2 = DEEPSEEK_V3._replace(name="DeepSeek-V3.2", indexer=Indexer(64, 2048))
KIMI_K3 = Model(
    *("Kimi-K3", 7168, Heads(96, 96, 192, 128), 33792),
    Moe(896, 16, 3584, 3072, shared=2),
    q_rank=1536,
    layers=93,
    vocabulary=163840,
    delta=DeltaHeads(96, 96),
)
