"""The measures of `tenon eval`."""
