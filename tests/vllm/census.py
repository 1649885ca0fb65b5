"""A vLLM worker extension that counts the calls to Tenon's kernels in the worker's process."""

import contextlib

from tenon._control import count_calls


class Census:
    def start_census(self):
        self._census = contextlib.ExitStack()
        self._calls = self._census.enter_context(count_calls())

    def end_census(self):
        self._census.close()
        return {kernel.partition(".")[2]: calls for kernel, (calls, _) in self._calls.items()}
