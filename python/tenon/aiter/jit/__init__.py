"""AITER's `jit` package. Tenon compiles nothing at run time, so only the question about the card is here."""
