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


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Repeats the totals as Rust's harness words them, which is what `cargo xtask test-matrix` counts."""
    passed, failed, skipped = (terminalreporter.stats.get(kind, []) for kind in ["passed", "failed", "skipped"])
    for report in skipped:
        terminalreporter.line(f"test {report.nodeid} ... ignored, {report.longrepr[2].removeprefix('Skipped: ')}")
    terminalreporter.line(f"test result: {len(passed)} passed; {len(failed)} failed; {len(skipped)} ignored")
