"""One side's process: a vLLM engine that does what the runner asks."""

import random
import time
from pydoc_data.topics import topics
from typing import Any

from tenon._census import Census
from tenon.bench.serve.logprobs import Score, Scores
from tenon.bench.serve.process import answer_calls
from tenon.bench.serve.workloads import Batch, Request

_MOST_TOKEN_IDS = 16000  # Special tokens mostly lie above.


class Engine:
    def start(self, folder: str, options: dict[str, Any]) -> dict[str, Any]:
        import vllm

        began = time.perf_counter()
        self._llm = vllm.LLM(folder, worker_extension_cls="tenon.bench.serve.worker.Probe", **options)
        seconds = time.perf_counter() - began
        ranks = self._llm.collective_rpc("tenon_started")
        return {
            "seconds": seconds,
            "vllm": vllm.__version__,
            "table": ranks[0]["table"],
            "weight_bytes": max(rank["weight_bytes"] for rank in ranks),
            "cache_tokens": self._llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens,
        }

    def time(self, batches: list[Batch]) -> list[float]:
        """Return the seconds that each batch takes."""
        return [self._generate(batch) for batch in batches]

    def peak_bytes(self) -> int:
        return int(max(self._llm.collective_rpc("tenon_peak_bytes")))

    def census(self, batches: list[Batch]) -> list[Census]:
        """Return the first rank's kernels for each batch."""
        found = []
        for batch in batches:
            self._llm.collective_rpc("tenon_start_census")
            self._generate(batch)
            found.append(self._llm.collective_rpc("tenon_end_census")[0])
        return found

    def score(self, batch: Batch) -> Scores:
        """Score each prompt, and then an answer that is forced to repeat the text's next token.

        A request joins at each step, so that its prompt shares a batch with the decodes of those before it.
        """
        engine, outputs = self._llm.llm_engine, []
        for row, request in enumerate(batch):
            *prompt, forced = self._text(row, request._replace(prompt=request.prompt + 1))
            sampling = _greedy(request.answer, logprobs=1, prompt_logprobs=1, allowed_token_ids=[forced])
            engine.add_request(f"scored-{row}", {"type": "token", "prompt_token_ids": prompt}, sampling)
            outputs += engine.step()
        while engine.has_unfinished_requests():
            outputs += engine.step()

        steps: dict[str, list[Score]] = {"prefill": [], "decode": []}
        for output in sorted(outputs, key=lambda output: output.request_id):
            [answer] = output.outputs
            first, *rest = map(_score, answer.token_ids, answer.logprobs)
            steps["prefill"] += [*map(_score, output.prompt_token_ids[1:], output.prompt_logprobs[1:]), first]
            steps["decode"] += rest
        return Scores(steps, self._fingerprints())

    def _generate(self, batch: Batch) -> float:
        prompts = [{"prompt_token_ids": self._random_tokens(request)} for request in batch]
        sampling = [_greedy(request.answer) for request in batch]
        began = time.perf_counter()
        outputs = self._llm.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - began
        for request, output in zip(batch, outputs, strict=True):
            if (length := len(output.outputs[0].token_ids)) != request.answer:
                raise RuntimeError(f"an answer has {length} tokens, expected {request.answer}")
        return seconds

    def _random_tokens(self, request: Request) -> list[int]:
        tokens = range(min(_MOST_TOKEN_IDS, self._llm.model_config.get_vocab_size()))
        return random.Random(request.seed).choices(tokens, k=request.prompt)

    def _text(self, row: int, request: Request) -> list[int]:
        """A trained model gets prose, from Python's manual: on random tokens it has no clear preference."""
        if self._llm.model_config.skip_tokenizer_init:
            return self._random_tokens(request)
        pages = sorted(topics.values(), key=len, reverse=True)
        return list(self._llm.get_tokenizer().encode(pages[row][:4000])[: request.prompt])

    def _fingerprints(self) -> dict[str, str] | None:
        ranks = self._llm.collective_rpc("tenon_fingerprints")
        if None in ranks:
            return None
        names = {name for rank in ranks for name in rank}
        return {name: " ".join(rank.get(name, "") for rank in ranks) for name in names}


def _greedy(tokens: int, **more: Any) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(
        max_tokens=tokens,
        temperature=0,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        **more,
    )


def _score(token: int, candidates: dict[int, Any]) -> Score:
    top_token = max(sorted(candidates), key=lambda each: candidates[each].logprob)
    return Score(candidates[token].logprob, top_token)


if __name__ == "__main__":
    answer_calls(Engine())
