import subprocess
import sys
from pathlib import Path

import pytest

HADOLINT = Path(sys.executable).with_name("hadolint")


@pytest.mark.skipif(not HADOLINT.exists(), reason="hadolint has no wheel for this platform")
def test_hadolint_passes():
    done = subprocess.run(
        [HADOLINT, Path(__file__).parent.parent / "Dockerfile"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
