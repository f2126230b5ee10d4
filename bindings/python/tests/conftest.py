"""A pair of engines in this process, and a target in another."""

from collections.abc import Iterator

import pytest

import farside
from support import Far, Pair


@pytest.fixture(params=["shm", "tcp"])
def provider(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def engine() -> Iterator[farside.Engine]:
    with farside.Engine(["shm", "tcp"]) as engine:
        yield engine


@pytest.fixture
def pair(provider: str) -> Iterator[Pair]:
    with farside.Engine([provider], name="near") as near, farside.Engine([provider], name="far") as far:
        yield Pair(near, far, near.connect(far.address()))


@pytest.fixture
def far(provider: str) -> Iterator[Far]:
    with Far(provider) as far:
        yield far
