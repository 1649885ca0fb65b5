"""What the engines are asked to do, and how their times become figures."""

import dataclasses
import random
from collections.abc import Sequence
from typing import NamedTuple, Self

PARTS = "decode", "prefill", "mixed", "logprobs"
SHORTEST_CONTEXT = 64

_LEAD_IN = 8  # Decode steps that are left out of the figure, with all that comes before them.


class Request(NamedTuple):
    """`seed` names the prompt's tokens, so requests with one seed meet in the prefix cache."""

    seed: str
    prompt: int
    answer: int


Batch = list[Request]
Rounds = Sequence[Sequence[float]]  # For each round, the seconds that each of its batches took.


@dataclasses.dataclass(frozen=True)
class Decode:
    """One decode step: the difference between a long answer and a short one to the same prompts."""

    batch: int
    context: int
    steps: int
    unit = "ms"

    @property
    def name(self) -> str:
        return f"decode {self.batch}"

    def cached_tokens(self, state: int = 0) -> int:
        """`state` is the room of a sequence's recurrent states, in tokens."""
        return self.batch * (self.context + _LEAD_IN + self.steps + state)

    def answers(self, length: int) -> Batch:
        return [Request(f"decode {row}", self.context, length) for row in range(self.batch)]

    def batches(self, turn: int) -> list[Batch]:
        return [self.answers(_LEAD_IN), self.answers(_LEAD_IN + self.steps)]

    def figure(self, rounds: Rounds) -> float:
        short, long = (min(times[batch] for times in rounds) for batch in (0, 1))
        return (long - short) / self.steps * 1e3


@dataclasses.dataclass(frozen=True)
class Prefill:
    """The time to the first token of prompts that the engine has not seen."""

    prompts: int
    length: int
    name = "prefill"
    unit = "ms"

    def cached_tokens(self, state: int = 0) -> int:
        return self.prompts * (self.length + state)

    def batches(self, turn: int) -> list[Batch]:
        return [[Request(f"prefill {turn} {row}", self.length, 1) for row in range(self.prompts)]]

    def figure(self, rounds: Rounds) -> float:
        return min(seconds for [seconds] in rounds) * 1e3


@dataclasses.dataclass(frozen=True)
class Mixed:
    """Continuous batching. Every round has new text of the same lengths, and so takes the same steps."""

    requests: int
    prompts: tuple[int, int]
    answers: tuple[int, int]
    name = "mixed"
    unit = "tokens/s"

    def cached_tokens(self, state: int = 0) -> int:
        return 0  # The scheduler admits what fits.

    def batches(self, turn: int) -> list[Batch]:
        draw = random.Random(1).randint
        seeds = (f"mixed {turn} {row}" for row in range(self.requests))
        return [[Request(seed, draw(*self.prompts), draw(*self.answers)) for seed in seeds]]

    def figure(self, rounds: Rounds) -> float:
        [batch] = self.batches(0)
        return sum(request.answer for request in batch) / min(seconds for [seconds] in rounds)


Task = Decode | Prefill | Mixed


@dataclasses.dataclass(frozen=True)
class Workload:
    """The sizes of a run. `sequences` and `step_tokens` are the most that the engine takes in one step."""

    batches: tuple[int, ...] = (1, 8, 32, 128)
    context: int = 1024
    steps: int = 64
    prefill: tuple[int, int] = (2, 4096)
    requests: int = 384
    prompts: tuple[int, int] = (100, 1500)
    answers: tuple[int, int] = (32, 256)
    sequences: int = 128
    step_tokens: int = 8192
    skip: tuple[str, ...] = ()

    @property
    def longest(self) -> int:
        """The most tokens in one sequence."""
        decode = self.context + _LEAD_IN + self.steps
        return max(decode, self.prefill[1] + 1, self.prompts[1] + self.answers[1], SHORTEST_CONTEXT)

    def tasks(self) -> list[Task]:
        parts: dict[str, list[Task]] = {
            "decode": [Decode(batch, self.context, self.steps) for batch in self.batches],
            "prefill": [Prefill(*self.prefill)],
            "mixed": [Mixed(self.requests, self.prompts, self.answers)],
        }
        return [task for part, tasks in parts.items() if part not in self.skip for task in tasks]

    def scored(self) -> Batch:
        """The requests whose log-probabilities are compared, in steps small enough for vLLM's graphs."""
        longest = min(240, self.context, self.longest - 16)
        return [Request(f"scored {row}", max(2, longest * (12 - row) // 12), 16) for row in range(12)]

    def clipped(self, limit: int) -> Self:
        """Return the workload with no sequence longer than `limit`."""
        if limit < SHORTEST_CONTEXT:
            raise ValueError(f"its context is {limit} tokens, expected at least {SHORTEST_CONTEXT}")
        if self.longest <= limit:
            return self
        steps, answers = min(self.steps, limit // 2), _at_most(self.answers, limit // 2)
        return dataclasses.replace(
            self,
            context=min(self.context, limit - _LEAD_IN - steps),
            steps=steps,
            prefill=(self.prefill[0], min(self.prefill[1], limit - 1)),
            prompts=_at_most(self.prompts, limit - answers[1]),
            answers=answers,
        )


def _at_most(bounds: tuple[int, int], limit: int) -> tuple[int, int]:
    return min(bounds[0], limit), min(bounds[1], limit)


ON_A_GPU = Workload()
ON_A_CPU = Workload(
    batches=(1, 8),
    context=128,
    steps=16,
    prefill=(2, 256),
    requests=16,
    prompts=(16, 192),
    answers=(8, 32),
    sequences=8,
    step_tokens=512,
)
