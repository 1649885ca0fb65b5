"""Decode with one MLA layer whose cache is dealt over the processes, and compare with an undivided cache.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

It uses a GPU for each process if there are enough, and otherwise the CPU. The inputs are random.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import tenon
from tenon import distributed

LATENT, ROPE, PAGE = 512, 64, 16
SCALE = (128 + ROPE) ** -0.5


def normal(*shape: int) -> Tensor:
    """Draw on the CPU, where one seed gives every process the same values."""
    return torch.empty(shape, dtype=torch.bfloat16).copy_(torch.randn(shape, device="cpu"))


class Cache:
    """One shard's pages, with room for `batch` sequences of `longest` tokens over all ranks."""

    def __init__(self, shard: tenon.Shard, batch: int, longest: int) -> None:
        pages = int(distributed.local_lens(torch.tensor(longest), shard)) // PAGE + 1
        self.shard = shard
        self.table = torch.arange(batch * pages, dtype=torch.int32).view(batch, pages)
        self.rows = torch.empty(batch * pages, PAGE, LATENT + ROPE, dtype=torch.bfloat16)

    def slots(self, positions: Tensor, sequences: Tensor) -> Tensor:
        return distributed.local_slots(positions, sequences, self.table, PAGE, self.shard)


def decode(args: argparse.Namespace) -> tuple[int, int, float]:
    """Return the tokens on this rank, those on all ranks, and the largest difference of any step."""
    torch.manual_seed(0)
    shard = distributed.own_shard(interleave=args.interleave)
    lens = torch.tensor([args.context, args.context * 5 // 7], dtype=torch.int32)
    longest = args.context + args.steps * args.tokens
    own, whole = Cache(shard, len(lens), longest), Cache(tenon.Shard(0, 1), len(lens), longest)
    own_heads = slice(shard.rank * args.heads, (shard.rank + 1) * args.heads)
    angles = torch.arange(longest)[:, None] * 10000.0 ** -(torch.arange(0, ROPE, 2) / ROPE)
    cos, sin = angles.cos(), angles.sin()

    # Every rank sees every token of the prompts, and stores those that have a slot here.
    sequences, positions = torch.where(torch.arange(args.context) < lens[:, None])
    kv = normal(len(positions), LATENT), normal(len(positions), ROPE)
    for cache in (own, whole):
        tenon.write_mla_cache(*kv, cache.rows, cache.slots(positions, sequences))

    difference = 0.0
    sequences = torch.arange(len(lens)).repeat_interleave(args.tokens)
    for _ in range(args.steps):
        positions = (lens[:, None] + torch.arange(args.tokens)).flatten()
        lens = lens + args.tokens
        rotation = tenon.Rotation(positions, cos, sin, "gptj")
        q = normal(len(positions), shard.ranks * args.heads, LATENT + ROPE)[:, own_heads]
        kv = normal(len(positions), LATENT), normal(len(positions), ROPE)
        inputs = q[..., :LATENT], q[..., LATENT:], *kv, rotation

        # A rank needs the query of a token that another rank stores, hence `all_queries`.
        q = tenon.mla_prepare(*inputs, own.rows, own.slots(positions, sequences), all_queries=True)
        out = distributed.mla_attention(
            *(q[..., :LATENT], q[..., LATENT:], own.rows, own.table, distributed.local_lens(lens, shard)),
            scale=SCALE,
            shard=shard._replace(global_lens=lens),
        )

        q = tenon.mla_prepare(*inputs, whole.rows, whole.slots(positions, sequences))
        alone = tenon.mla_attention(
            q[..., :LATENT], q[..., LATENT:], whole.rows, whole.table, lens, scale=SCALE
        )
        difference = max(difference, (out.float() - alone.float()).abs().nan_to_num(torch.inf).max().item())
    return int(distributed.local_lens(lens, shard).sum()), int(lens.sum()), difference


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text}, expected at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--context", type=positive, default=1000, help="tokens in the longer of two prompts")
    parser.add_argument("--heads", type=positive, default=12, help="query heads on each rank")
    parser.add_argument("--tokens", type=positive, default=4, help="new tokens for each sequence in a step")
    parser.add_argument("--steps", type=positive, default=8, help="decode steps")
    parser.add_argument("--interleave", type=positive, default=1, help="consecutive positions on one rank")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")

    gpus = sum(len(backend.devices) for backend in tenon.backends() if backend.device_type == "cuda")
    device = torch.device("cpu")
    if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    with device:
        held, total, difference = decode(args)
    print(
        f"rank {dist.get_rank()} of {dist.get_world_size()} on {device} holds {held} of {total} tokens; "
        f"largest difference {difference:g}\n",
        end="",  # One write, so that the ranks' lines do not mix
        flush=True,
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
