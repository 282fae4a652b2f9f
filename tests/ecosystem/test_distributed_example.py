import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"


@pytest.mark.parametrize(("engine", "row_bytes"), [("ddp", 8), ("fsdp", 4)])
def test_example_learns_and_grows_under_torchrun(engine, row_bytes, tmp_path):
    # The launcher and the ranks meet through files, so no store listens on a port.
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        *(f"--rdzv-endpoint={tmp_path}/launcher", EXAMPLE, f"--engine={engine}", "--steps=40"),
        *(f"--init-method=file://{tmp_path}/ranks", f"--checkpoint={tmp_path}/saved"),
    ]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    output = subprocess.check_output(command, text=True, env=environment, timeout=400)
    first, *_, last = re.findall(r"loss (\S+), (\d+) units, (\d+) bytes", output)
    assert float(last[0]) < 0.6 * float(first[0])
    assert (first[1:], last[1:]) == (("32", str(32 * row_bytes)), ("64", str(64 * row_bytes)))
    assert (tmp_path / "saved" / ".metadata").exists()
