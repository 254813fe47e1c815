import os
import subprocess
import sys

import pytest
from helpers import DBDN_COMMAND, save_image


@pytest.mark.skipif(sys.platform != "linux", reason="reads the settings that libgomp prints")
def test_dry_run_disables_openmp_spin_waiting():
    command = [*DBDN_COMMAND, "train", "--recipe", "quick", "--minutes", "1", "--dry-run"]
    command += ["--data", save_image("a.png"), "--device", "cpu"]
    variables = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    variables["OMP_DISPLAY_ENV"] = "VERBOSE"
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "GOMP_SPINCOUNT = '0'" in result.stderr
