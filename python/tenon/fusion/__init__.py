"""A `torch.compile` pass that joins neighbouring Tenon operators into their one-launch forms.

Example:
    fusion = FusionPass()
    compiled = torch.compile(model, options={"post_grad_custom_post_pass": fusion})
"""

from tenon.fusion._pass import FusionPass

__all__ = ["FusionPass"]
