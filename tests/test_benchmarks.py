import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_device_benchmark_runs_to_its_end(tmp_path):
    script, out = Path(__file__).parents[1] / "benchmarks/gpu.py", tmp_path / "results.json"
    subprocess.run([sys.executable, script, "--tiny", "--out", out], check=True, capture_output=True)
    report = json.loads(out.read_text())
    rows = [*report["checks"], *report["matmuls"], *report["whole_models"]]
    assert [row for row in rows if "error" in row and row.get("type") != "PyTorch int4"] == []
    assert [row["type"] for row in report["whole_models"] if row["decode"] > 0] == [
        "Q4_K_M",
        "dense bfloat16",
        "Q8_0",
    ]
