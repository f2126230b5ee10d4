"""The wheel that FARSIDE_WHEEL names, alone in a new environment."""

import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

HELLO = Path(__file__).parents[1] / "examples" / "hello.py"


@pytest.fixture(scope="module")
def bare(tmp_path_factory: pytest.TempPathFactory) -> Path:
    wheel = os.environ.get("FARSIDE_WHEEL") or pytest.skip("FARSIDE_WHEEL names no wheel")
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder)
    output(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-index", wheel)
    return folder


def output(*command: str | Path, **environment: str) -> str:
    return subprocess.run(command, env=environment, cwd="/", stdout=subprocess.PIPE, text=True, check=True).stdout


def test_it_moves_bytes_between_processes(bare: Path, provider: str) -> None:
    assert output(bare / "bin/python", HELLO, provider) == f"swapped over {provider}: side.far\n"


def test_it_links_only_the_c_runtime(bare: Path) -> None:
    [module] = bare.rglob("_native*.so")
    libraries = re.findall(r"^\s*(lib[\w-]+)\.so", output("ldd", module, PATH=os.environ["PATH"]), re.MULTILINE)
    assert {"libc"} <= set(libraries) <= {"libc", "libm", "libgcc_s", "libdl", "libpthread", "librt", "libutil"}


def test_providers_without_their_libraries_say_why(bare: Path, tmp_path: Path) -> None:
    # The loader stops at these empty files, as it would at the end of its path on a machine without the libraries.
    for name in ["libibverbs.so.1", "libfabric.so.1", "libfabric.so"]:
        (tmp_path / name).touch()
    program = "import farside, json; print(json.dumps(farside.info()))"
    info = json.loads(output(bare / "bin/python", "-c", program, LD_LIBRARY_PATH=str(tmp_path)))
    reasons = {provider["name"]: provider["unavailable"] for provider in info}
    assert reasons["shm"] is reasons["tcp"] is None
    assert "libfabric" in reasons["ofi"]
    assert re.search("libibverbs|not in this build", reasons["verbs"])
    assert output(bare / "bin/python", HELLO, LD_LIBRARY_PATH=str(tmp_path)) == "swapped over shm: side.far\n"


def test_it_brings_the_command(bare: Path) -> None:
    command = [bare / "bin/farside", "bench", "--json", "--blocks=4", "--region=1MiB", "--duration=10ms"]
    assert json.loads(output(*command))["verified"]
    assert subprocess.run([bare / "bin/farside", "nonsense"], capture_output=True).returncode == 2
