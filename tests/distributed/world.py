"""Runs every case in a world of processes, and saves each rank's results: FOLDER RANKS DEVICE.

It forks before any thread or device exists, so that PyTorch is imported only once.
"""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tenon import distributed
from tests.distributed.cases import CASES, rank_call


def attend(arguments, options):
    lse = arguments[0].new_empty(arguments[0].shape[1::-1], dtype=torch.float32)
    return distributed.mla_attention(*arguments, lse=lse, **options), lse


def refusal(arguments, options):
    """Return the message, and whether the output kept its values."""
    out = torch.ones_like(arguments[0], dtype=torch.bfloat16)
    try:
        distributed.mla_attention(*arguments, out=out, **options)
    except ValueError as error:
        return str(error), bool((out == 1).all())
    return "", False


def refusals(device):
    (q_latent, q_rope, cache, *batch), options = rank_call(CASES["verify"], device)
    shard = options["shard"]
    return {
        "shard": refusal((q_latent, q_rope, cache, *batch), options | {"shard": shard._replace(ranks=9)}),
        "q_rope": refusal((q_latent, q_rope[:, :1], cache, *batch), options),
        "cache": refusal((q_latent, q_rope, cache[..., :8], *batch), options),
    }


def replayed(device):
    """Capture a call at other lengths, and replay it at the case's own."""
    arguments, options = rank_call(CASES["verify"], device)
    lengths = arguments[4], options["shard"].global_lens
    for lens in lengths:
        lens.sub_(2)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = attend(arguments, options)
    for lens in lengths:
        lens.add_(2)
    graph.replay()
    torch.cuda.synchronize()
    results = tuple(x.cpu() for x in results)
    graph.reset()  # NCCL cannot shut down while a graph holds its calls.
    return results


def run(rank, folder, ranks, device):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl",
        f"file://{folder}/rendezvous",
        datetime.timedelta(seconds=120),
        world_size=ranks,
        rank=rank,
    )
    results = {"refusals": refusals(device)}  # First, to show that the group still works after them
    results |= {name: attend(*rank_call(case, device)) for name, case in CASES.items()}
    arguments, options = rank_call(CASES["interleaved_ragged"], device)
    options["max_query_len"] = 3
    results["too long"] = attend(arguments, options)
    results["skipped"] = attend(arguments, options | {"out": torch.ones_like(arguments[0])})
    if ranks == 2:  # Tracing is slow, so one rank does it, and the other receives its part.
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager") if rank else attend
        results["compiled"] = compiled(*rank_call(CASES["verify"], device))
    if ranks == 3:
        pair = dist.new_group([1, 2])
        if rank > 0:
            results["pair"] = attend(*rank_call(CASES["verify"], device, pair))
    if device != "cpu":
        results["replayed"] = replayed(device)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, ranks, device = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    torch.multiprocessing.start_processes(run, (folder, ranks, device), ranks, start_method="fork")
