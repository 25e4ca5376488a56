"""The build backend: scikit-build-core's, and then the tag that auditwheel finds true of the wheel.

The tag depends on the libraries that the build linked against; scripts/wheel supplies old ones.
AUDITWHEEL_PLAT asks for one tag, and the build fails if that is untrue.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def build_wheel(  # type: ignore[no-redef]
    wheel_directory: str,
    config_settings: dict[str, list[str] | str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        wheel = Path(scratch, build.build_wheel(scratch, config_settings, metadata_directory))
        tagged = Path(scratch, "tagged")
        # With no patcher, a wheel that needs a library outside the tag's list is refused.
        repair = ["repair", "--only-plat", "--patcher=none", f"--wheel-dir={tagged}", str(wheel)]
        is_required = "AUDITWHEEL_PLAT" in os.environ
        done = subprocess.run([sys.executable, "-m", "auditwheel", *repair], check=is_required)
        if done.returncode == 0:
            (wheel,) = tagged.iterdir()
        else:
            print(f"No manylinux tag is true of {wheel.name}: it is for this system alone.")
        Path(wheel_directory).mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel, wheel_directory)
    return wheel.name
