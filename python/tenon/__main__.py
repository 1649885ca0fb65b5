"""Runs the `tenon` command as `python -m tenon`."""

from tenon.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
