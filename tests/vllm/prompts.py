"""The requests for the small checkpoints, and the judgement of their log-probabilities."""

import torch

VOCAB = 101  # As in tests/transformers/models.py
NEW_TOKENS = 6

_generator = torch.Generator().manual_seed(0)
_SHARED = torch.randint(VOCAB, (70,), generator=_generator).tolist()
PROMPTS = [_SHARED + torch.randint(VOCAB, (n,), generator=_generator).tolist() for n in range(3, 80, 10)]

# Each request may choose only one token, so that all engines see the same text. The log-probabilities are
# those from before that restriction.
FORCED = list(range(10, 10 + len(PROMPTS)))


@torch.no_grad()
def log_probabilities(model):
    """Return a transformers model's rows for the requests, [requests * NEW_TOKENS, VOCAB]."""
    texts = [prompt + [token] * (NEW_TOKENS - 1) for prompt, token in zip(PROMPTS, FORCED, strict=True)]
    return (
        torch.cat([model(torch.tensor([text])).logits[0, -NEW_TOKENS:] for text in texts])
        .float()
        .log_softmax(-1)
    )


def largest_error(rows, expected, quantile=1.0):
    """Return the worst row's distance from its expected one, relative to that one's spread; or a quantile."""
    rows, expected = (x - x.mean(-1, keepdim=True) for x in map(torch.as_tensor, (rows, expected)))
    assert rows.shape == expected.shape == (len(PROMPTS) * NEW_TOKENS, VOCAB)
    return float(((rows - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(quantile))
