"""PyTorch's tensors."""

import pytest

import farside
from support import Pair

torch = pytest.importorskip("torch", reason="PyTorch is optional, and is not installed")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn", "int64", "bool"])
def test_tensors_move_by_tensors_of_indices(pair: Pair, dtype: str) -> None:
    source = torch.arange(48).remainder(7).reshape(6, 8).to(getattr(torch, dtype))
    target = torch.zeros_like(source)
    region, page_bytes = pair.far.register(target[2:]), source[0].nbytes
    mine, theirs = (
        pair.near.pages(pair.near.register(source), page_bytes),
        pair.peer.pages(pair.remote(region), page_bytes),
    )
    pair.peer.write_pages(mine, torch.tensor([5, 0, 1])[::2], theirs, torch.tensor([0, 3], dtype=torch.int32)).wait()
    assert torch.equal(target.float()[[2, 5]], source.float()[[5, 1]])
    assert not target.float()[[0, 1, 3, 4]].any()


def test_weights_that_need_gradients_are_written_in_place(pair: Pair) -> None:
    trained, serving = torch.nn.Linear(4, 4).weight, torch.nn.Linear(4, 4).weight
    region = pair.far.register(serving)
    pair.peer.write(pair.near.register(trained), 0, pair.remote(region), 0, region.nbytes).wait()
    assert torch.equal(trained, serving)


def test_a_region_keeps_the_memory_that_its_tensor_gives_up(engine: farside.Engine) -> None:
    weights = torch.nn.Parameter(torch.full([64 << 20], 7, dtype=torch.uint8), requires_grad=False)
    region = engine.register(weights)
    weights.data = torch.zeros(1, dtype=torch.uint8)
    assert torch.frombuffer(region, dtype=torch.uint8).eq(7).all()


def test_tensors_with_no_one_range_of_memory_are_refused(engine: farside.Engine) -> None:
    for tensor, reason in [
        (torch.zeros(2, 3).t(), "not contiguous"),
        (torch.zeros(1).expand(4), "not contiguous"),
        (torch.zeros(2, 2).to_sparse(), "in place"),
        (torch.zeros(2, device="meta"), "in place|no memory"),
    ]:
        with pytest.raises(farside.InvalidArgumentError, match=reason):
            engine.register(tensor)


def test_a_tensor_over_a_region_outlives_it(engine: farside.Engine) -> None:
    with engine.alloc(1 << 20) as region:
        tensor = torch.frombuffer(region, dtype=torch.bfloat16).fill_(3)
    del region
    assert tensor.eq(3).all()
