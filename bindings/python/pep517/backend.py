"""The build backend: maturin's, with the verbs provider wherever that can be built.

The other providers need only cargo. Verbs needs libclang and RDMA headers, and `farside info` says if it is left out.
"""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None
Hook = Callable[[str, Settings, str | None], str]

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def _has_rdma_headers() -> bool:
    command = ["pkg-config", "--exists", "libibverbs"]
    return shutil.which(command[0]) is not None and subprocess.run(command, check=False).returncode == 0


def _with_verbs(build: Hook) -> Hook:
    def hook(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
        if _has_rdma_headers():
            arguments = [*maturin.get_maturin_pep517_args(config_settings), "--features", "ofi,verbs"]
            try:
                return build(wheel_directory, {"maturin.build-args": arguments}, metadata_directory)
            except SystemExit:
                pass  # Maturin has printed the cause, which is usually a missing libclang.
        print("Building without the verbs provider, which needs libclang, libibverbs-dev and librdmacm-dev.")
        return build(wheel_directory, config_settings, metadata_directory)

    return hook


build_wheel = _with_verbs(maturin.build_wheel)
build_editable = _with_verbs(maturin.build_editable)
