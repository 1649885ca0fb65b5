"""(q/k RMSNorm ->) RoPE -> cache write."""

import pytest
import torch

import tenon
from tests.fusion.harness import assert_same_bits, normal

pytestmark = pytest.mark.once_per_device

HEAD = 32
WHOLE_CHAIN = {"rope_cache": 1, "head_norm_rope": 2}


def inputs(tokens=5, cache_type=torch.bfloat16):
    """A packed QKV matrix of 4, 2 and 2 heads, and what `State` takes. One slot is skipped."""
    slots = torch.randperm(64)[:tokens]
    slots[1] = -1
    kv = normal(4, 2, 16, 2 * HEAD).to(cache_type)
    return [
        normal(tokens, 8 * HEAD),
        normal(2, HEAD),
        torch.randint(16, (tokens,)),
        normal(16, HEAD),
        kv,
        slots,
    ]


class State:
    def __init__(self, gains, positions, table, kv, slots):
        self.q_gain, self.k_gain = gains[0], gains[1]
        self.rotation = tenon.Rotation(positions, *table.chunk(2, -1))
        self.cache = tenon.KvCache(*kv.chunk(2, -1), "hnd")
        self.slots = slots

    def write(self, k, v):
        tenon.write_cache(k, v, self.cache, self.slots)

    def rotate_and_write(self, q, k, v):
        q, k = tenon.rope(q, k, self.rotation)
        self.write(k, v)
        return q


def heads(qkv):
    return [part.unflatten(-1, (-1, HEAD)) for part in qkv.split([4 * HEAD, 2 * HEAD, 2 * HEAD], -1)]


def qwen3(qkv, *rest):
    state, (q, k, v) = State(*rest), heads(qkv)
    return state.rotate_and_write(tenon.rms_norm(q, state.q_gain), tenon.rms_norm(k, state.k_gain), v)


def qwen3_in_place(qkv, *rest):
    state, (q, k, v) = State(*rest), heads(qkv.neg().neg())  # A copy that Inductor does not remove
    tenon.rms_norm(q, state.q_gain, out=q)
    tenon.rms_norm(k, state.k_gain, out=k)
    tenon.rope(q, k, state.rotation, q_out=q, k_out=k)
    state.write(k, v)
    return q.contiguous()


def qwen3_by_hand(qkv, *rest):
    state = State(*rest)
    gains = {"q_norm_weight": state.q_gain, "k_norm_weight": state.k_gain}
    return tenon.rope_and_cache(*heads(qkv), state.rotation, state.cache, state.slots, **gains)


@pytest.mark.usefixtures("both_wrappers")
@pytest.mark.parametrize("function", [qwen3, qwen3_in_place])
def test_the_whole_chain_is_one_launch(compiler, function):
    compiler.check(function, inputs(), fused=WHOLE_CHAIN, launches={"rope": 1})


@pytest.mark.parametrize("function", [qwen3, qwen3_in_place])
def test_one_inductor_graph_serves_every_token_count(compiler, function):
    compiled = compiler.compile(function, inductor=True, dynamic=True)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        arguments = inputs(tokens)
        with torch.compiler.set_stance(stance):
            outcome = compiler.run(compiled, arguments)
        assert outcome.launches == {"rope": 1}
        assert_same_bits(outcome, compiler.run(qwen3_by_hand, arguments))
    assert compiler.fusion.counts == WHOLE_CHAIN


@pytest.mark.usefixtures("both_wrappers")
@pytest.mark.parametrize("in_place", [False, True])
def test_the_norms_join_rope_where_the_cache_is_written_outside_the_graph(compiler, in_place):
    def layer(qkv, *rest):
        state, (q, k, _) = State(*rest), heads(qkv)
        q, k = tenon.rms_norm(q, state.q_gain), tenon.rms_norm(k, state.k_gain)
        return tenon.rope(q, k, state.rotation, **({"q_out": q, "k_out": k} if in_place else {}))

    compiler.check(layer, inputs(), fused={"head_norm_rope": 2}, launches={"rope": 1}, inductor=True)


def test_norms_that_rope_was_given_by_hand_follow_it_into_the_write(compiler):
    def layer(qkv, *rest):
        state, (q, k, v) = State(*rest), heads(qkv)
        q, k = tenon.rope(q, k, state.rotation, k_norm_weight=state.k_gain, norm_eps=0.5)
        state.write(k, v)
        return q

    compiler.check(layer, inputs(), fused={"rope_cache": 1}, launches={"rope": 1})


def test_an_fp8_cache_with_scales_for_each_token(compiler, target):
    def layer(qkv, k_scale, v_scale, *rest):
        state = State(*rest)
        state.cache = state.cache._replace(k_scale=k_scale, v_scale=v_scale)
        state.rotation = state.rotation._replace(style="gptj")
        return state.rotate_and_write(*heads(qkv))

    qkv, *rest = inputs(cache_type=target.fp8)
    arguments = [qkv, torch.ones(4, 2, 16), torch.ones(4, 2, 16), *rest]
    compiler.check(layer, arguments, fused={"rope_cache": 1}, launches={"rope": 1}, inductor=True)


def test_norms_of_another_shape_join_a_call_that_was_fused_by_hand(compiler):
    def layer(qkv, *rest):
        state, (q, k, v) = State(*rest), heads(qkv)
        q = tenon.rms_norm(q.contiguous().view(-1, HEAD), state.q_gain).view(q.shape)
        k = tenon.rms_norm(k[None], state.k_gain)[0]
        return tenon.rope_and_cache(q, k, v, state.rotation, state.cache, state.slots)

    compiler.check(layer, inputs(), fused={"head_norm_rope": 2}, launches={"rope": 1})


def test_a_reader_of_q_moves_behind_the_write(compiler):
    def layer(qkv, *rest):
        state, (q, k, v) = State(*rest), heads(qkv)
        q, k = tenon.rope(q, k, state.rotation)
        negated = -q
        state.write(k, v)
        return negated

    compiler.check(layer, inputs(), fused={"rope_cache": 1}, launches={"rope": 1})


def k_is_returned(state, q, k, v):
    q, k = tenon.rope(q, k, state.rotation)
    state.write(k, v)
    return q, k[:, 1]


def k_is_rotated_in_an_input(state, q, k, v):
    tenon.rope(q, k, state.rotation, q_out=q, k_out=k)
    state.write(k, v)


def k_is_also_v(state, q, k, v):
    q, k = tenon.rope(q, k, state.rotation)
    state.write(k, k)
    return q


def only_some_tokens_are_written(state, q, k, v):
    q, k = tenon.rope(q, k, state.rotation)
    tenon.write_cache(k[2:], v[2:], state.cache, state.slots[2:])
    return q


def v_comes_from_rotated_q(state, q, k, v):
    q, k = tenon.rope(q, k, state.rotation)
    state.write(k, -q[:, :2])
    return q


def q_meets_the_cache_before_the_write(state, q, k, v):
    q, k = tenon.rope(q, k, state.rotation)
    table, lengths = (torch.full(shape, 3, dtype=torch.int32, device=q.device) for shape in ((5, 1), (5,)))
    attended = tenon.paged_attention(q, state.cache, table, lengths)
    state.write(k, v)
    return attended


def q_is_overwritten_before_the_write(state, q, k, v):
    q = -q
    rotated, k = tenon.rope(q, k, state.rotation)
    tenon.rms_norm(q, None, out=q)
    state.write(k, q[:, :2])
    return rotated


@pytest.mark.parametrize(
    "body",
    [
        k_is_returned,
        k_is_rotated_in_an_input,
        k_is_also_v,
        only_some_tokens_are_written,
        v_comes_from_rotated_q,
        q_meets_the_cache_before_the_write,
        q_is_overwritten_before_the_write,
    ],
)
def test_rope_is_left_alone_when(compiler, body):
    compiler.check_left_alone(lambda qkv, *rest: body(State(*rest), *heads(qkv)), inputs())


@pytest.mark.usefixtures("both_wrappers")
def test_a_reader_of_the_packed_matrix_sees_k(compiler):
    def layer(qkv, *rest):
        state, packed = State(*rest), -qkv
        q, k, v = heads(packed)
        tenon.rope(q, k, state.rotation, q_out=q, k_out=k)
        state.write(k, v)
        return -packed[:, 4 * HEAD - 1 : 4 * HEAD + 1]

    compiler.check_left_alone(layer, inputs())


Q_NORMS = {
    "has_no_weight": lambda q, gain: tenon.rms_norm(q, None),
    "offsets_its_weight": lambda q, gain: tenon.rms_norm(q, gain, weight_offset=1.0),
    "rounds_its_steps": lambda q, gain: tenon.rms_norm(q, gain, round_steps=True),
    "adds_a_residual": lambda q, gain: tenon.add_rms_norm(q, q, gain)[0],
    "spans_all_heads": lambda q, gain: tenon.rms_norm(q.flatten(1), gain.repeat(4)).view(q.shape),
    "has_another_epsilon": lambda q, gain: tenon.rms_norm(q, gain, 0.5),
}


@pytest.mark.parametrize("name", Q_NORMS)
def test_one_norm_stays_when_it(compiler, name):
    def layer(qkv, *rest):
        state, (q, k, v) = State(*rest), heads(qkv)
        return state.rotate_and_write(Q_NORMS[name](q, state.q_gain), tenon.rms_norm(k, state.k_gain), v)

    fused = {"rope_cache": 1, "head_norm_rope": 1}
    compiler.check(layer, inputs(), fused=fused, launches={"norm": 1, "rope": 1})


def test_a_norm_stays_when_it_has_another_reader(compiler):
    def layer(qkv, *rest):
        state, (q, k, v) = State(*rest), heads(qkv)
        q = tenon.rms_norm(q, state.q_gain)
        return state.rotate_and_write(q, k, v), q

    compiler.check(layer, inputs(), fused={"rope_cache": 1}, launches={"norm": 1, "rope": 1})


def test_a_norm_stays_when_rope_writes_over_its_input(compiler):
    def layer(qkv, *rest):
        state, (q, k, v) = State(*rest), heads(-qkv)
        spare = q.as_strided(q.shape, q.stride(), 2 * HEAD)  # Half of q, and all of k
        k = tenon.rms_norm(k, state.k_gain)
        tenon.rope_and_cache(heads(qkv)[0], k, v, state.rotation, state.cache, state.slots, q_out=spare)
        return -spare

    compiler.check_left_alone(layer, inputs())
