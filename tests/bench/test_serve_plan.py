"""What `tenon bench serve` decides before any engine starts: models, workloads, memory and waves."""

import dataclasses
import json

import pytest

from tenon._testing.models import QWEN3_5_397B
from tenon.bench.serve import footprint
from tenon.bench.serve.builtin import BUILT_IN
from tenon.bench.serve.host import Host
from tenon.bench.serve.models import Model, find_model
from tenon.bench.serve.plan import Settings, floor_and_goal, make_job, make_waves
from tenon.bench.serve.workloads import ON_A_CPU, ON_A_GPU, Decode, Mixed, Prefill

GIB = 1 << 30
H200 = Host(on_gpu=True, card="H200", has_floors=True, free_bytes=139 * GIB, cores=16)
H100 = dataclasses.replace(H200, free_bytes=78 * GIB)
CPU = Host(on_gpu=False, card="Chip", has_floors=False, free_bytes=16 * GIB, cores=4)
CONFIG = BUILT_IN["qwen3-8b"].config


def job_of(model="qwen3-8b", host=H200, workload=ON_A_GPU, alone=False, **options):
    model = find_model(model, options) if isinstance(model, str) else model
    return make_job(model, Settings(workload, options, alone=alone), host)


def waves_of(jobs, host):
    return [[(job.model.name, *sides) for job, sides in wave] for wave in make_waves(jobs, host)]


def test_only_a_folder_with_weights_is_not_seeded(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(CONFIG))
    (tmp_path / "training_args.bin").write_bytes(b"123")
    assert find_model(str(tmp_path), {}).seeded
    (tmp_path / "model.safetensors").write_bytes(b"12345")
    assert find_model(str(tmp_path), {}) == Model(str(tmp_path), CONFIG, tmp_path, 5)
    assert find_model(str(tmp_path), {"load_format": "dummy"}).seeded
    assert find_model(str(config), {}) == Model(str(config), CONFIG)


@pytest.mark.parametrize("options", [{}, {"load_format": "dummy"}])
def test_a_name_is_fetched_from_the_hub_with_weights_unless_they_are_seeded(options, tmp_path, monkeypatch):
    def snapshot_download(name, allow_patterns, **_):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
        if "pytorch_model*.bin" in allow_patterns:
            (tmp_path / "pytorch_model.bin").write_bytes(b"123")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert find_model("someone/model", options).seeded == bool(options)
    assert (tmp_path / "pytorch_model.bin").exists() != bool(options)


def test_figures_come_from_the_best_rounds():
    assert Decode(8, 1024, 64).figure([[0.1, 0.5], [0.2, 0.356]]) == pytest.approx(4)
    assert Prefill(2, 4096).figure([[0.13], [0.129]]) == pytest.approx(129)
    assert Mixed(10, (5, 9), (20, 20)).figure([[4.0], [2.0]]) == 100


@pytest.mark.parametrize("task", ON_A_GPU.tasks()[-2:], ids=lambda task: task.name)
def test_each_round_has_new_text_of_the_same_lengths(task):
    [first], [second] = task.batches(0), task.batches(1)
    assert [request[1:] for request in first] == [request[1:] for request in second]
    assert len({request.seed for request in first + second}) == 2 * len(first)


@pytest.mark.parametrize("workload", [ON_A_GPU, ON_A_CPU, dataclasses.replace(ON_A_CPU, context=1)])
@pytest.mark.parametrize("limit", [64, 100, 1024, 4096])
def test_no_request_is_longer_than_the_models_context(workload, limit):
    config = {"model_type": "llava", "text_config": CONFIG | {"max_position_embeddings": limit}}
    job = job_of(Model("short", config), workload=workload)
    batches = [job.workload.scored(), *(batch for task in job.workload.tasks() for batch in task.batches(0))]
    for request in (request for batch in batches for request in batch):
        assert 0 < request.prompt < request.prompt + request.answer <= job.options["max_model_len"] <= limit


def test_a_built_in_model_has_the_standard_engine():
    assert job_of("deepseek-tp8").options == {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": 8200,
        "max_num_seqs": 128,
        "max_num_batched_tokens": 8192,
        "gpu_memory_utilization": 0.05,
        "kv_cache_memory_bytes": 3 * GIB,
    }


@pytest.mark.parametrize(
    ("name", "weights_gib", "per_token"),
    [
        ("qwen3-8b", 10.9, 98304),
        ("qwen3-30b-fp8", 15.1, 49152),
        ("deepseek-tp8", 20.8, 18432),
        ("kimi-k3-tp8", 35.1, 4 * 1152),
        ("qwen3.5-tp8", 25.0, 4 * 1024),
        ("deepseek-v3.2-tp8", 21.0, 16 * (1152 + 132)),
    ],
)
def test_memory_is_estimated_from_the_config(name, weights_gib, per_token):
    config = BUILT_IN[name].config
    assert footprint.weight_bytes(config) / GIB == pytest.approx(weights_gib, rel=0.02)
    assert footprint.cache_bytes_per_token(config, ranks=1) == per_token


@pytest.mark.parametrize(("name", "block", "row"), [("kimi-k3-tp8", 768, 1152), ("qwen3.5-tp8", 576, 1024)])
def test_the_cache_holds_every_sequences_states(name, block, row):
    """vLLM's block spans 4 layers. A sequence has 3 groups of states, and up to 3 blocks for each."""
    job = job_of(name)
    blocks = job.options["kv_cache_memory_bytes"] // (4 * block * row)
    assert 128 * (-(-1756 // block) + 9) < blocks < 128 * 20
    assert job.pair_bytes < H200.free_bytes

    def capacity(blocks):
        return int(blocks / (-(-8200 // block) + 9) * 8200)

    assert all(job.fits(task, capacity(blocks)) for task in ON_A_GPU.tasks())
    assert capacity(500) > 128 * 1096 and not job.fits(Decode(128, 1024, 64), capacity(500))


def test_ranks_share_the_states_and_qwens_layers_may_be_given_by_an_interval():
    whole = QWEN3_5_397B.config()
    del whole["layer_types"]
    assert footprint.cache_bytes_per_token(whole, ranks=8) == 15 * 1024
    assert footprint.state_tokens(whole, ranks=8) == footprint.state_tokens(BUILT_IN["qwen3.5-tp8"].config, 1)


def test_as_many_pairs_start_together_as_fit():
    names = "qwen3-8b", "qwen3-30b-fp8", "deepseek-tp8"
    assert waves_of([job_of(name) for name in names], H200) == [
        [("qwen3-8b", "stock", "tenon"), ("qwen3-30b-fp8", "stock", "tenon")],
        [("deepseek-tp8", "stock", "tenon")],
    ]
    assert len(make_waves([job_of(name, H100) for name in names], H100)) == 3


@pytest.mark.parametrize(
    "job",
    [
        job_of(Model("model", CONFIG, weight_bytes=70 * GIB)),
        job_of(Model("model", CONFIG | {"linear_num_key_heads": 16})),
        job_of(Model("model", CONFIG | {"mamba_d_state": 16})),
        job_of(Model("model", {"model_type": "gpt2"})),
        job_of(Model("model", CONFIG), alone=True),
        job_of(Model("model", CONFIG), gpu_memory_utilization=0.8),
    ],
)
def test_an_engine_that_cannot_share_has_the_card_and_vllms_own_cache(job):
    assert waves_of([job, job_of()], H200)[:2] == [[("model", "stock")], [("model", "tenon")]]
    assert "kv_cache_memory_bytes" not in job.options
    assert job.options.get("gpu_memory_utilization") in (None, 0.8)


def test_the_cache_holds_the_largest_batch():
    job = job_of(workload=dataclasses.replace(ON_A_GPU, context=2048))
    assert job.options["kv_cache_memory_bytes"] > 128 * (2048 + 72) * 98304


def test_on_a_cpu_the_cache_always_has_a_set_size():
    job = job_of(Model("model", {"model_type": "gpt2"}), CPU, ON_A_CPU)
    assert job.options["kv_cache_memory_bytes"] < CPU.free_bytes / 2


def test_a_built_in_models_own_floors_need_hopper_and_the_standard_run():
    assert floor_and_goal(job_of(), "decode 8", H200) == (1.15, 1.33)
    assert floor_and_goal(job_of("kimi-k3-tp8"), "decode 8", H200) == (1.2, None)
    assert floor_and_goal(job_of("qwen3.5-tp8"), "mixed", H200) == (1.0, None)
    assert floor_and_goal(job_of(kv_cache_dtype="fp8"), "decode 8", H200) == (0.98, None)
    assert floor_and_goal(job_of(max_model_len=2048), "prefill", H200) == (0.98, None)
    assert floor_and_goal(job_of(), "decode 8", CPU) == (None, None)
