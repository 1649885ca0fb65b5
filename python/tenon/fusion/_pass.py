"""The pass as Inductor sees it."""

import hashlib
from collections import Counter
from pathlib import Path

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from tenon.fusion._graph import remove_unused
from tenon.fusion._rules import RULES


class FusionPass(CustomGraphPass):
    """Give it to Inductor as `post_grad_custom_post_pass`.

    `counts` maps the name of each rule to the launches that it has removed, over all graphs seen so far.
    A graph that Inductor finds in its cache was fused when it was stored, and is not counted again.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def __call__(self, graph: Graph) -> None:
        """Rewrite a functionalised graph in place."""
        for name, rule in RULES.items():
            # Last to first: of two writes into one buffer, the later must be out of the earlier's way.
            for node in list(graph.nodes)[::-1]:
                if rule(node):
                    self.counts[name] += 1
            remove_unused(graph)
        graph.lint()

    def uuid(self) -> str:
        """Return a hash of the pass's source, which keys Inductor's cache."""
        sources = sorted(Path(__file__).parent.glob("*.py"))
        return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
