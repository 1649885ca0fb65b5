"""Learns a model's layers from its config."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tenon._check.layers import Layer, Model, in_lacking_format
from tenon._check.learn import from_vllm
from tenon._check.learn.build import UnknownModel, build
from tenon._check.learn.ledger import Ledger
from tenon._check.learn.names import StoredNames
from tenon._check.learn.ranks import Ranks
from tenon._check.learn.survey import survey
from tenon._check.learn.trace import Trace
from tenon._check.learn.unread import with_unread
from tenon._checkpoint.config import model_dtype
from tenon._checkpoint.fields import Fields
from tenon._checkpoint.files import Files
from tenon._checkpoint.formats import Quantization
from tenon._checkpoint.methods import read_quantization


def read_model(name: str, tp: int) -> Model:
    """Raise ValueError if the config is broken, no library has the model, or `tp` does not divide it."""
    with _quietly():
        files = Files(name)
        config = files.config
        dtype, quantization = model_dtype(config), read_quantization(files)
        try:
            source, layers = _from_transformers(config, quantization, Ranks(tp))
        except UnknownModel as unknown:
            source, layers = _from_vllm(config, quantization, Ranks(tp), unknown)
    if quantization.cache.is_lacking:
        layers.append(in_lacking_format("kv_cache", "cache", 0, quantization.cache))
    return Model(config.name("model_type"), source, dtype, quantization.cache, layers)


def _from_transformers(config: Fields, quantization: Quantization, ranks: Ranks) -> tuple[str, list[Layer]]:
    built = build(config)
    ledger = Ledger(Trace(built.model), quantization, StoredNames(built.model, built.is_wrapped), ranks)
    return type(built.model).__name__, with_unread(survey(ledger), config, built)


def _from_vllm(
    config: Fields, quantization: Quantization, ranks: Ranks, unknown: UnknownModel
) -> tuple[str, list[Layer]]:
    if importlib.util.find_spec("vllm") is None:
        raise ValueError(f"{unknown}, and vLLM is not installed")
    try:
        model = from_vllm.build(config)
    except ValueError as error:
        raise ValueError(f"{unknown}, and {error}") from error
    return f"vLLM's {type(model).__name__}", list(from_vllm.Walk(model, quantization, ranks).layers())


@contextmanager
def _quietly() -> Iterator[None]:
    """The libraries' advice on speed and tokens does not concern a model without weights."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
