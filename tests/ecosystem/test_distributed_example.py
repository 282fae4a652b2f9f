import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"


def losses_under_torchrun(engine, row_bytes, folder):
    folder.mkdir()
    # The launcher and the ranks meet through files, so no store listens on a port.
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        *(f"--rdzv-endpoint={folder}/launcher", EXAMPLE, f"--engine={engine}", "--steps=40"),
        *(f"--init-method=file://{folder}/ranks", f"--checkpoint={folder}/saved"),
    ]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    output = subprocess.check_output(command, text=True, env=environment, timeout=400)
    first, *_, last = reports = re.findall(r"loss (\S+), (\d+) units, (\d+) bytes", output)
    assert float(last[0]) < 0.6 * float(first[0])
    assert (first[1:], last[1:]) == (("32", str(32 * row_bytes)), ("64", str(64 * row_bytes)))
    assert (folder / "saved" / ".metadata").exists()
    return [float(report[0]) for report in reports]


def test_example_learns_and_grows_alike_on_both_engines(tmp_path):
    ddp = losses_under_torchrun("ddp", 8, tmp_path / "ddp")
    fsdp = losses_under_torchrun("fsdp", 4, tmp_path / "fsdp")
    assert fsdp == pytest.approx(ddp, abs=0.01)
