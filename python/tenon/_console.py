"""The console on which the commands print, and the form of their tables."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from tenon._census import Census


def stdout_console() -> Console:
    """Return a console that takes text literally, and is 100 columns wide when it is not a terminal."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 100
    return console


def new_table(words: Sequence[str], numbers: Sequence[str] = ()) -> Table:
    """Return an empty table with columns of words, and then of numbers."""
    return Table(
        *(Column(header, overflow="fold") for header in words),
        *(Column(header, justify="right", overflow="fold") for header in numbers),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )


def census_table(census: Census) -> Table:
    """Return the census as a table, the longest first."""
    table = new_table(["kernel"], ["calls", "total ms", "µs/call", "share"])
    total = sum(seconds for _, seconds in census.values()) or 1.0
    for name, (calls, seconds) in sorted(census.items(), key=lambda item: -item[1][1]):
        each = seconds / calls * 1e6
        table.add_row(name, f"{calls:,}", f"{seconds * 1e3:.2f}", f"{each:.1f}", f"{seconds / total:.1%}")
    return table
