"""The `forward` of an accelerated decoder stack: transformers' arguments in, transformers' output out."""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from tenon._autograd import record
from tenon.transformers import _cache, _support
from tenon.transformers._architectures import SPARSE_STACKS
from tenon.transformers._decoder import Decoder
from tenon.transformers._pages import Sequences
from tenon.transformers._watch import Watch
from tenon.transformers._weights import save_apart

# Newer versions of transformers call `past_key_values` `cache`.
CACHE_FIELD = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"

FP8_CACHE = "_tenon_fp8_cache"  # An attribute of the stack, so that copies of the model have it too


class _Prepared(NamedTuple):
    decoder: Decoder
    watch: Watch


# Kept outside the model, so that copying or pickling it takes no pages or graphs along.
_prepared: weakref.WeakKeyDictionary[nn.Module, _Prepared] = weakref.WeakKeyDictionary()
_building = threading.Lock()  # Building a decoder moves the weights.


def forget(stack: nn.Module) -> None:
    """Drop the stack's decoder, and with it the decoder's hold on the weights. Filled caches end here."""
    _prepared.pop(stack, None)


def prepare(stack: nn.Module) -> Decoder:
    """Return the decoder of a stack that has passed `check_stack`, building it if need be."""
    if stack not in _prepared or _prepared[stack].watch.changed():
        pool = _prepared.pop(stack).decoder.pool if stack in _prepared else None
        decoder = Decoder(stack, hasattr(stack, FP8_CACHE), pool)
        save_apart(stack)
        _prepared[stack] = _Prepared(decoder, Watch(stack))
    return _prepared[stack].decoder


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="Tenon's layers page their cache and capture CUDA graphs themselves, so they cannot be in a graph"
)
def forward(
    stack: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    *,
    cache: Any = None,
    **options: Any,
) -> Any:
    """Stand in for `LlamaModel.forward` and its like."""
    config = stack.config
    cache = past_key_values if cache is None else cache
    use_cache = config.use_cache if use_cache is None else use_cache
    wanted_states = _option(options, config, "output_hidden_states")
    _check_options(stack, options)
    sequences = _cache.sequences_in(cache)
    decoder = _current_decoder(stack) if sequences is None else _decoder_of(stack, sequences)

    hidden = _embed(stack, decoder, input_ids, inputs_embeds)
    batch = hidden.shape[0]
    starting = sequences is None
    if sequences is None:
        sequences = decoder.start(batch, _depth(stack), cached=use_cache or cache is not None)
    elif batch != sequences.batch:
        raise ValueError(f"forward: the input has {batch} rows, expected {sequences.batch} like the cache")
    mask = _mask(attention_mask, hidden, sequences.columns)
    positions = _positions(position_ids, hidden, sequences.columns)
    if mask is None and cache is None and not use_cache and bool((positions.diff() != 1).any()):
        raise ValueError("forward: position_ids mark packed sequences, expected one sequence in each row")

    inputs = hidden, mask, positions, sequences, bool(wanted_states)
    states = decoder.run(*inputs)
    # Looking for changes comes second, so that a GPU works meanwhile. A stale step is taken back.
    if not starting and _is_stale(stack, decoder):
        sequences.crop(sequences.columns - hidden.shape[1])
        _current_decoder(stack)
        states = _decoder_of(stack, sequences).run(*inputs)
    record("an accelerated model", states, (inputs_embeds,))

    if cache is None and use_cache:
        cache = DynamicCache()
    if starting and cache is not None:
        _cache.adopt(cache, sequences)
    output = (MoeModelOutputWithPast if isinstance(stack, SPARSE_STACKS) else BaseModelOutputWithPast)(
        last_hidden_state=states[-1],  # type: ignore[arg-type, unused-ignore]
        hidden_states=_select_states(states, wanted_states),
        **{CACHE_FIELD: cache if use_cache else None},
    )
    return output.to_tuple() if _option(options, config, "return_dict") is False else output


def _option(options: dict[str, Any], config: Any, name: str) -> Any:
    value = options.get(name)
    return getattr(config, name, None) if value is None else value


def _check_options(stack: Any, options: dict[str, Any]) -> None:
    if torch._C._is_tracing() or torch.compiler.is_exporting():
        raise ValueError(
            "forward: the model is being traced or exported, expected a plain call: "
            "Tenon's paging runs in Python, which a trace would freeze"
        )
    if stack.training:
        raise ValueError(
            "forward: model is in training mode, expected model.eval(): Tenon computes no gradients"
        )
    if _option(options, stack.config, "output_attentions"):
        raise ValueError("forward: output_attentions is set, expected False: Tenon never forms the weights")
    if isinstance(stack, SPARSE_STACKS) and _option(options, stack.config, "output_router_logits"):
        raise ValueError(
            "forward: output_router_logits is set in the call or the config, expected False: Tenon keeps none"
        )
    if options.get("is_causal") is False:
        raise ValueError("forward: is_causal is False, expected causal attention")
    if options.get("cu_seq_lens_q") is not None:
        raise ValueError("forward: cu_seq_lens_q marks packed sequences, expected one sequence in each row")


def _depth(stack: Any) -> int:
    """Return how many layers run. An early exit lowers the config's number for a while."""
    return len(range(len(stack.layers))[: stack.config.num_hidden_layers])


def _current_decoder(stack: nn.Module) -> Decoder:
    """Return the decoder of the stack as it is now, or refuse the stack."""
    with _building:
        _support.check_stack(stack)
        return prepare(stack)


def _decoder_of(stack: nn.Module, sequences: Sequences) -> Decoder:
    """Return the stack's latest decoder, if it can continue these sequences."""
    with _building:
        prepared = _prepared.get(stack)
    if prepared is None or prepared.decoder.pool is not sequences.pool:
        raise ValueError(
            "forward: the cache was filled by another model, or before this one was moved or changed, "
            "expected an empty cache or one that this model filled"
        )
    if (depth := _depth(stack)) != sequences.depth:
        raise ValueError(f"forward: the model runs {depth} layers, expected the cache's {sequences.depth}")
    return prepared.decoder


def _is_stale(stack: nn.Module, decoder: Decoder) -> bool:
    prepared = _prepared.get(stack)
    return prepared is None or prepared.decoder is not decoder or prepared.watch.changed()


def _embed(stack: Any, decoder: Decoder, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("forward: input_ids and inputs_embeds are both given or both missing, expected one")
    hidden: Tensor = stack.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    if hidden.dim() != 3 or hidden.shape[2] != decoder.width or hidden.numel() == 0:
        name, shape = ("inputs_embeds", hidden.shape) if input_ids is None else ("input_ids", input_ids.shape)
        width = f", {decoder.width}" if input_ids is None else ""
        raise ValueError(f"forward: {name} has shape {list(shape)}, expected [batch, tokens{width}]")
    if hidden.dtype != decoder.dtype or hidden.device != decoder.device:
        raise ValueError(
            f"forward: inputs_embeds is {hidden.dtype} on {hidden.device}, "
            f"expected {decoder.dtype} on {decoder.device} like the model"
        )
    return hidden.detach() if hidden.requires_grad else hidden


def _mask(mask: object, hidden: Tensor, past: int) -> Tensor | None:
    if mask is None:
        return None
    batch, columns = hidden.shape[0], past + hidden.shape[1]
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] < columns:
        came = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise ValueError(
            f"forward: attention_mask {came}, expected a 2-D padding mask [{batch}, {columns}] "
            "over the cached and new tokens"
        )
    return (mask if mask.shape[1] == columns else mask[:, :columns]).to(hidden.device)


def _positions(position_ids: Tensor | None, hidden: Tensor, past: int) -> Tensor:
    batch, columns, _ = hidden.shape
    if position_ids is None:
        return torch.arange(past, past + columns, device=hidden.device)[None]
    if position_ids.shape not in ((batch, columns), (1, columns)):
        raise ValueError(
            f"forward: position_ids has shape {list(position_ids.shape)}, expected [{batch} or 1, {columns}]"
        )
    return position_ids.to(hidden.device)


def _select_states(states: list[Tensor], wanted: Any) -> Any:
    """`output_hidden_states` is a flag, or the numbers of the layers whose outputs are wanted."""
    if not wanted:
        return None
    if isinstance(wanted, list | tuple | set):
        return tuple(state if layer in wanted else None for layer, state in enumerate(states[1:]))
    return tuple(states)
