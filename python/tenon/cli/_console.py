"""The console on which the subcommands print."""

from rich.console import Console


def stdout_console() -> Console:
    """Return a console that takes text literally, and is 100 columns wide when it is not a terminal."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 100
    return console
