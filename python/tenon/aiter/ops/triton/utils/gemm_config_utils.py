"""The look-up by which vLLM picks between AITER's products."""


def get_gemm_config(
    config_name: str,
    M: int,
    N: int | None = None,
    K: int | None = None,
    bounds: object = None,
    specialized_filename: str | None = None,
    backend: str | None = None,
    B: int | None = None,
) -> tuple[dict[str, object], bool]:
    """Return no settings, and that the shape is not tuned. vLLM then keeps to the general products."""
    return {}, False
