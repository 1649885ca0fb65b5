"""One tensor-parallel rank's share of a size. Each method raises ValueError if there is no equal share."""

import dataclasses

from tenon._check.layers import Heads
from tenon._checkpoint.formats import Format


@dataclasses.dataclass(frozen=True)
class Ranks:
    count: int

    def share(self, size: int, what: str) -> int:
        if size % self.count:
            raise ValueError(f"--tp {self.count} does not divide the {size} {what}")
        return size // self.count

    def heads(self, whole: Heads) -> Heads:
        """Ranks that outnumber the KV heads get one each."""
        queries = self.share(whole.queries, "attention heads")
        keys = 1 if self.count % whole.keys == 0 else self.share(whole.keys, "KV heads")
        return whole._replace(queries=queries, keys=keys)

    def columns(self, size: int, name: str, format: Format) -> int:
        share = self.share(size, f"columns of {name}")
        if share % format.granule and self.count > 1:
            raise ValueError(
                f"--tp {self.count} leaves each rank {share} columns of {name}, "
                f"expected a multiple of {format.granule} for {format}"
            )
        return share

    def vocabulary(self, size: int) -> int:
        return -(-size // self.count)  # Engines pad it.
