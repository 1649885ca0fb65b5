"""GSM8K as lm-eval defines it: 5-shot, greedy, and scored by strict and by flexible match."""

import logging
import random
from importlib.resources import files
from typing import Any, NamedTuple

from tenon._accuracy.greedy import make_greedy
from tenon._accuracy.problems import final_number, parse_number

_SEED = 1234  # lm-eval's own, for the choice of examples


class Score(NamedTuple):
    """The share of problems solved, and its standard error. One problem has none."""

    mean: float
    error: float | None


def _judge(problem: dict[str, str], extracted: list[str]) -> dict[str, float]:
    """lm-eval compares text, by which 18.50 is not 18.5."""
    return {"exact_match": float(parse_number(extracted[0]) == final_number(problem["answer"]))}


class Gsm8k:
    """The problems of the Hugging Face Hub, or your own. Those also supply each other's worked examples."""

    def __init__(self, problems: list[dict[str, str]] | None, limit: int | None) -> None:
        import datasets
        import yaml
        from lm_eval.tasks import TaskManager

        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        # Asking lm-eval for the task by name would index all of its tasks, which takes many seconds.
        settings = yaml.safe_load((files("lm_eval") / "tasks" / "gsm8k" / "gsm8k.yaml").read_text())
        if problems is not None:
            splits = {"test": datasets.Dataset.from_list(problems)}
            settings |= {
                "custom_dataset": lambda **_: splits,
                "training_split": None,
                "fewshot_split": "test",
                "process_results": _judge,
            }
        self._tasks = TaskManager(include_defaults=False).load([settings])
        self._task = self._tasks["tasks"]["gsm8k"]
        self._problems = self._task.test_docs()
        self.count = min(len(self._problems), limit or len(self._problems))

    def text(self) -> str:
        """All the problems, with their solutions."""
        return "\n\n".join(f"{self._task.doc_to_text(each)} {each['answer']}" for each in self._problems)

    def scores(self, model: Any, tokenizer: Any, batch: int) -> tuple[Score, Score]:
        """Return the strict and the flexible score. Every model gets the same prompts."""
        from lm_eval import evaluate
        from lm_eval.models.huggingface import HFLM

        random.seed(_SEED)
        self._task.set_fewshot_seed(_SEED)
        make_greedy(model)
        subject = HFLM(model, tokenizer=tokenizer, batch_size=batch, backend="causal")
        results = evaluate(subject, self._tasks, limit=self.count, log_samples=False)["results"]["gsm8k"]

        def score(match: str) -> Score:
            error = results[f"exact_match_stderr,{match}"]
            return Score(float(results[f"exact_match,{match}"]), None if error == "N/A" else float(error))

        return score("strict-match"), score("flexible-extract")
