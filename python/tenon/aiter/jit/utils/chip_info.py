"""What the calls run on.

`get_cu_num` is absent on purpose: SGLang takes it to mean that `wvSpltK` is there too.
"""

import torch

from tenon import backends


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def get_gfx() -> str:
    """Name the current card's target, such as "gfx942" or "sm_90", or say "cpu" if Tenon has no card."""
    if not any(backend.device_type != "cpu" and backend.devices for backend in backends()):
        return "cpu"
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return str(card.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
