"""A module that SGLang imports before it learns that no shape has a tuned kernel."""

from tenon.aiter._arguments import placeholder

get_flydsl_hgemm_kernel_params = placeholder("get_flydsl_hgemm_kernel_params", "FlyDSL kernels")
