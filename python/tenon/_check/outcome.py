"""Runs a case, and holds each output both to the conformance suite's judge and to the case's limit."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

import tenon
from tenon._check.cases import NO_ROUNDING, Case, free_memory
from tenon._testing.call import Call
from tenon._testing.judge import Near, relative_error


class Error(NamedTuple):
    """How far one output is from the reference. `fault` is the judge's, and empty if it has none."""

    output: str
    size: float
    limit: float
    fault: str = ""

    def failure(self) -> str:
        if self.size <= self.limit:
            return self.fault and f"{self.output} is off by more than rounding: {self.fault}"
        distance = f"is off by {self.size:.2%}" if math.isfinite(self.size) else "is wrong"
        return f"{self.output} {distance}, expected an error of at most {self.limit:.1%}"


class Outcome(NamedTuple):
    """`error` is that of the output nearest to its limit. `failure` is empty if the case passed."""

    case: Case
    operator: str
    kernel: str
    error: Error | None
    failure: str


def run_case(case: Case, device: torch.device) -> Outcome:
    operator = kernel = ""
    try:
        if case.weight_bytes > 0.8 * free_memory(device):
            raise MemoryError(f"its weights need {case.weight_bytes / 1e9:.1f} GB; try a larger --tp")
        torch.manual_seed(0)
        with device:
            call = case.build()
            operator = call.operator.__name__
            kernel = tenon.plan(call.operator, **call.arguments).kernel
            errors = list(_errors(case, call.for_kernel(kernel)))
    except (MemoryError, RuntimeError, ValueError) as error:
        return Outcome(case, operator, kernel, None, _first_line(str(error)) or type(error).__name__)
    worst = max(errors, key=lambda error: (bool(error.failure()), error.size / error.limit))
    return Outcome(case, operator, kernel, worst, worst.failure())


def _errors(case: Case, call: Call) -> Iterator[Error]:
    """Only the outputs are copied, since a model's weights may not fit twice."""
    names = {tensor.data_ptr(): name for name, tensor in call.tensors().items()}
    before = [copy.copy(expectation) for expectation in call.expectations]
    for expectation in before:
        expectation.tensor = expectation.tensor.clone()
    call.operator(**call.arguments)
    for expectation, result in zip(before, (each.tensor for each in call.expectations), strict=True):
        name = names[result.data_ptr()]
        limit = case.limits.get(name, case.limit) if isinstance(expectation, Near) else NO_ROUNDING
        yield Error(name, relative_error(expectation, result), limit, _first_line(expectation.fault(result)))
        if case.row_limit is not None:
            yield Error(f"a row of {name}", relative_error(expectation, result, by_row=True), case.row_limit)


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
