"""Prints each operator's schema and a digest of its results, to compare between PyTorch versions.

Usage: fingerprint.py FOLDER

The calls are those of tests/ops. The first run leaves their arguments' bytes in the folder and later runs
read them, so that the digests depend on neither PyTorch's generator nor its rounding.
"""

import collections
import hashlib
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

sys.path.append(str(Path(__file__).parents[1]))

from tenon._testing.call import Call
from tenon._testing.memory import Mirror, storage_bytes
from tests.support.samples import CASES


def results(call: Call, returned: list[str], stem: Path) -> bytes:
    """Run with the caller's outputs and with allocated ones, and return all that either leaves behind."""
    for name, tensor in call.tensors().items():
        memory, file = storage_bytes(tensor).numpy(), Path(f"{stem} {name}")
        if not file.exists():
            file.write_bytes(memory.tobytes())
        memory[:] = memoryview(file.read_bytes())
    arguments = Mirror("cpu")(call.arguments), Mirror("cpu")(call.without(*returned))
    left = [(call.operator(**each), each) for each in arguments]
    return b"".join(storage_bytes(t).numpy().tobytes() for t in tree_leaves(left) if torch.is_tensor(t))


folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
digests = collections.defaultdict(hashlib.sha256)
for name, cases in CASES.items():
    for number, settings in enumerate(
        [cases.sample, cases.sample | cases.options, *cases.entangled.values()]
    ):
        call = cases.call(lambda _: torch.float8_e4m3fn, **settings)
        digests[cases.core_name].update(results(call, cases.returned.split(), folder / f"{name} {number}"))

print(f"PyTorch {torch.__version__}", file=sys.stderr)
schemas = {
    s.name.removeprefix("tenon::"): s for s in torch._C._jit_get_all_schemas() if s.name.startswith("tenon::")
}
if odd := schemas.keys() ^ digests.keys():
    sys.exit(f"These have cases or a schema, but not both: {', '.join(sorted(odd))}")
for name, schema in sorted(schemas.items()):
    print(schema, digests[name].hexdigest())
