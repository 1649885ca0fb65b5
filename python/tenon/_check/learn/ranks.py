"""One tensor-parallel rank's share of a size. Each method raises ValueError if there is no equal share."""

import dataclasses

from tenon._checkpoint.formats import Format
from tenon._testing.models import Heads


@dataclasses.dataclass(frozen=True)
class Ranks:
    count: int

    def share(self, size: int, what: str) -> int:
        if size % self.count:
            raise ValueError(f"--tp {self.count} does not divide the {size} {what}")
        return size // self.count

    def heads(self, whole: Heads) -> Heads:
        """Ranks that outnumber the KV heads get one each."""
        queries = self.share(whole.query, "attention heads")
        keys = 1 if self.count % whole.kv == 0 else self.share(whole.kv, "KV heads")
        return whole._replace(query=queries, kv=keys)

    def columns(self, size: int, name: str, format: Format) -> int:
        share = self.share(size, f"columns of {name}")
        if share % format.granule and self.count > 1:
            raise ValueError(
                f"--tp {self.count} leaves each rank {share} columns of {name}, "
                f"expected a multiple of {format.granule} for {format}"
            )
        return share

    def expert(self, inner: int, format: Format) -> tuple[int, Format]:
        """The plugin splits the groups of an expert's integer weights, where ranks would share them."""
        if self.count > 1:
            format = format.in_shares_of(self.share(inner, "columns of an expert"))
        return self.columns(inner, "an expert", format), format

    def vocabulary(self, size: int) -> int:
        return -(-size // self.count)  # Engines pad it.
