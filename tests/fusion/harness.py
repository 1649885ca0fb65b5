"""Compiles a function with the pass, runs it, and compares it with eager runs."""

import collections
import functools
from typing import Any, NamedTuple

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.compile_fx import fake_tensor_prop
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from tenon import _control
from tenon._testing.memory import Mirror
from tenon.fusion import FusionPass
from tenon.reference._numbers import bits


class Outcome(NamedTuple):
    """What a function returned, its arguments afterwards, and how often each kind of kernel ran."""

    result: Any
    arguments: Any
    launches: dict[str, int]


def rewrite_only(fusion, graph, inputs):
    """Inductor's passes over the graph, which also turn it back into calls in place, without its code."""
    fake_mode = detect_fake_mode(inputs)
    view_to_reshape(graph)
    with V.set_fake_mode(fake_mode), config.patch(post_grad_custom_post_pass=fusion, pattern_matcher=False):
        fake_tensor_prop(graph, inputs)
        post_grad_passes(graph, is_inference=True)
    graph.recompile()
    return graph


class Compiler:
    """Generating code takes seconds a graph, so only tests that set `inductor` do it."""

    def __init__(self, target):
        self.target = target
        self.fusion = FusionPass()

    def compile(self, function, *, inductor=False, dynamic=False):
        if inductor:
            options = {
                "post_grad_custom_post_pass": self.fusion,
                "fx_graph_cache": False,
                "compile_threads": 1,
            }
            return torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)
        if self.target.is_gpu:
            pytest.skip("what the pass decides does not depend on the device; a GPU runs the generated code")
        rewrite = functools.partial(rewrite_only, self.fusion)
        backend = aot_autograd(
            fw_compiler=rewrite, decompositions=select_decomp_table(), keep_inference_input_mutations=True
        )
        return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)

    def run(self, function, arguments):
        """Run on a copy of the arguments."""
        arguments = Mirror(self.target.device)(arguments)
        with self.target.force(), _control.count_calls() as counts:
            result = function(*arguments)
        launches = collections.Counter()
        for kernel, (calls, _) in counts.items():
            launches[kernel.partition(".")[2]] += calls
        return Outcome(result, arguments, dict(launches))

    def check(self, function, arguments, *, fused, launches, like=None, **how):
        """The compiled function must have the bits of `like` (by default, itself) run eagerly."""
        outcome = self.run(self.compile(function, **how), arguments)
        assert self.fusion.counts == fused
        assert outcome.launches == launches
        assert_same_bits(outcome, self.run(like or function, arguments))
        return outcome

    def check_left_alone(self, function, arguments):
        outcome, eager = self.run(self.compile(function), arguments), self.run(function, arguments)
        assert self.fusion.counts == {}
        assert outcome.launches == eager.launches
        assert_same_bits(outcome, eager)


def assert_same_bits(outcome, expected):
    ours, theirs = (tree_leaves((o.result, o.arguments)) for o in (outcome, expected))
    for index, (mine, wanted) in enumerate(zip(ours, theirs, strict=True)):
        if torch.is_tensor(wanted):
            assert (mine.dtype, mine.shape) == (wanted.dtype, wanted.shape), f"tensor {index}"
            assert torch.equal(bits(mine), bits(wanted)), f"tensor {index} differs"


def normal(*shape):
    return torch.randn(shape).bfloat16()
