"""Builds calls of the operators and judges their results, for the tests, `tenon check` and `tenon bench`.

Each family's module has builders, such as `gemm.linear_call(m, n, k)`. A builder draws its inputs on the
default device from PyTorch's default generator, inside poisoned memory, and returns a `Call`. The float64
reference runs only when the call's `expectations` are first read.
"""
