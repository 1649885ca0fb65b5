"""Drawn calls give the reference's result on every kernel that takes them, and change no other byte."""

import pytest

from tenon._testing.memory import Mirror, storage_bytes
from tests.property.layouts import scattered
from tests.property.numbered import NumberedCases, drawn_call, drawn_test
from tests.property.strategies import given_one_draw


@drawn_test(gpu=1000, model=195, cpu=312)
def test_drawn_calls(target, operator, draw):
    call = drawn_call(draw, target, operator)
    assert call.operator.__name__ == operator
    if target.plan(call).kernel:
        target.check(call)
    else:
        assert call.faults(target.run(call)) == []


@pytest.mark.once_per_device
def test_a_moved_call_is_still_judged(target, sample):
    """If nothing runs, the outputs keep their poison."""

    def check(draw):
        moved = scattered(sample, draw)
        assert moved.faults(Mirror(target.device))
        assert moved.for_kernel("hopper.linear_tiled").faults(Mirror(target.device))

    given_one_draw(0, check)


@pytest.mark.once_per_device
def test_a_number_names_one_case(request, target, monkeypatch):
    seen = []

    def record(draw):
        tensors = drawn_call(draw, target, "paged_attention").tensors().values()
        seen.append((draw.story, [storage_bytes(tensor).tolist() for tensor in tensors]))

    monkeypatch.setenv("TENON_SIZE", "small")
    for number in "112":
        monkeypatch.setenv("TENON_CASE", number)
        NumberedCases(request.node, target, "paged_attention").check(record, 0)
    assert len(seen) == 3 and seen[0] == seen[1] != seen[2]


@pytest.mark.once_per_device
def test_a_failure_is_shrunk_and_says_how_to_rerun_it(request, target, monkeypatch):
    def check(draw):
        rows, width = draw.integer(1, 90), draw.integer(1, 90)
        draw.story.append(f"{rows} x {width}")
        assert width < 3

    for name in ("TENON_CASE", "TENON_CASES", "TENON_SHARD"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(
        pytest.fail.Exception, match=r"(?s)As drawn:.*Shrunk:\n1 x 3\n.*Rerun: .*TENON_CASE=\d"
    ):
        NumberedCases(request.node, target, "linear").check(check, 200)
