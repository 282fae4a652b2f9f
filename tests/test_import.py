import subprocess
import sys


def test_import_loads_nothing_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); import flexgrad; "
        "print(*sorted(set(sys.modules) - before))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "flexgrad.kernels" in loaded
    heavy = ("torch._dynamo", "torch._inductor", "torch.distributed.fsdp", "triton", "sympy")
    assert [name for name in loaded if name.startswith(heavy)] == []
