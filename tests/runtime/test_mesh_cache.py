"""The cache and the samplers on several devices and processes."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lamina
from runtime.processes import run_python
from runtime.tour import OPTIONS, tour
from tiny import write_tiny

pytestmark = pytest.mark.slow
CODE = """
    import json, sys, jax, lamina
    from runtime.tour import OPTIONS, tour
    path, mesh, read, write, *cluster = sys.argv[1:]
    if cluster:
        jax.distributed.initialize(cluster[0], num_processes=2, process_id=int(cluster[1]))
    with lamina.load(path, mesh=json.loads(mesh), **OPTIONS) as llm:
        report = tour(llm, read, write)
        llm._engine.call(lambda: llm._engine.warm_up(1, 1))
    print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    path = write_tiny(folder / "tiny.gguf", type="Q8_0", layers=1, width=128)
    with lamina.load(path, **OPTIONS) as llm:
        yield llm, folder, tour(llm, folder, folder)


@pytest.mark.parametrize(("mesh", "processes"), [({"tensor": 2, "data": 2}, 1), ({"data": 2}, 2)])
def test_a_mesh_gives_one_devices_results_and_trades_saves_with_it(single, tmp_path, mesh, processes):
    llm, folder, wanted = single
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def process(index):
        arguments = [folder / "tiny.gguf", json.dumps(mesh), folder, tmp_path]
        arguments += [address, index] * (processes > 1)
        environment = {
            "JAX_NUM_CPU_DEVICES": 4 if processes == 1 else 1,
            "PYTHONPATH": Path(__file__).parents[1],
        }
        return json.loads(run_python(CODE, *arguments, **environment).splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(process, range(processes)))
    llm.sequences.clear()
    llm.clear_prefix_cache()
    for report in (*reports, tour(llm, tmp_path, tmp_path / "again")):
        assert report["ids"] == wanted["ids"]
        np.testing.assert_allclose(report["logits"], wanted["logits"], atol=1e-3, rtol=0)
