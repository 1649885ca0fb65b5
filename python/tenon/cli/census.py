"""Shows a census of kernels as a table."""

from rich.table import Table

from tenon._census import Census, take_census

__all__ = ["Census", "census_table", "take_census"]


def census_table(census: Census) -> Table:
    """Return the census as a table, the longest first."""
    table = Table(box=None, pad_edge=False)
    table.add_column("kernel", overflow="fold")
    for heading in ("calls", "total ms", "µs/call", "share"):
        table.add_column(heading, justify="right")
    total = sum(seconds for _, seconds in census.values()) or 1.0
    for name, (calls, seconds) in sorted(census.items(), key=lambda item: -item[1][1]):
        each = seconds / calls * 1e6
        table.add_row(name, f"{calls:,}", f"{seconds * 1e3:.2f}", f"{each:.1f}", f"{seconds / total:.1%}")
    return table
