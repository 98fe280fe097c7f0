"""The tasks against llama-perplexity in $LLAMA_CPP_BIN, on a small float model that wants a BOS."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lamina
from lamina.evals.tasks import TASKS
from llama_cpp_files import multiple_choice_bytes
from tiny import write_tiny

pytestmark = pytest.mark.oracle
BOS = {"tokenizer.ggml.add_bos_token": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("oracle") / "tiny.gguf", metadata=BOS)


@pytest.fixture(scope="module")
def peer(model):
    if not (program := Path(os.environ.get("LLAMA_CPP_BIN", "."), "llama-perplexity")).is_file():
        pytest.skip("LLAMA_CPP_BIN does not hold llama-perplexity")

    def peer(*flags, model=model):
        command = [
            program.resolve(),
            "-m",
            model,
            "-t",
            1,
            "-ctk",
            "f32",
            "-ctv",
            "f32",
            "-fa",
            "off",
            *flags,
        ]
        done = subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return (done.stdout + done.stderr).decode(errors="replace")

    return peer


@pytest.fixture(scope="module")
def own(model, peer):
    def own(type, **keys):
        task = TASKS[type](**{key: str(v) if isinstance(v, Path) else v for key, v in keys.items()})
        samples = task.samples(task.read(), llm.tokenizer)
        records = list(task.score(llm, samples, range(len(samples))))
        return records, {metric.name: metric for metric in task.metrics(records)}

    with lamina.load(model, precision="exact") as llm:
        yield own


def running_percent(metric):
    return pytest.approx(100 * np.cumsum(metric.values) / np.arange(1, metric.n + 1), abs=1e-3)


def numbers(pattern, printed):
    return np.array(re.findall(pattern, printed, re.MULTILINE), float)


def test_perplexity_and_kl(peer, own, shared_data, tmp_path):
    text, base = shared_data / "evals/wiki.test.raw", tmp_path / "base.bin"
    found = own("perplexity", data=text, context=256, chunks=3)[1]["perplexity"]
    flags = "-f", text, "-c", 256, "-b", 256, "--chunks", 3
    [theirs] = numbers(r"PPL = ([\d.]+) \+/- ([\d.]+)", peer(*flags))
    assert [found.value, found.stderr] == pytest.approx(theirs, rel=1e-4)

    found = own("perplexity", data=text, context=512, stride=64, chunks=3)[1]["perplexity"]
    assert found.value == pytest.approx(
        numbers(r"\[3\]([\d.]+)", peer(*flags, "--ppl-stride", 64))[0], rel=1e-4
    )

    peer(
        *flags, "--kl-divergence-base", base, model=write_tiny(tmp_path / "b.gguf", type="Q4_0", metadata=BOS)
    )
    printed = peer("-c", 256, "--kl-divergence-base", base, "--kl-divergence")
    found = own("kl", base_file=base, data=text)[1]
    for name, label, scale in [
        ("kl_divergence", r"Mean +KLD", 1),
        ("base_perplexity", r"Mean PPL\(base\)", 1),
        ("perplexity_ratio", r"Mean PPL\(Q\)/PPL\(base\)", 1),
        ("same_top_token", "Same top p", 100),
        ("delta_p_rms", "RMS Δp", 100),
    ]:
        [theirs] = numbers(rf"^{label} *: *([\d.]+) ± +([\d.]+)", printed)
        ours = np.array([found[name].value, found[name].stderr]) * scale
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5 * scale), name
    assert found["kl_p99"].value == pytest.approx(numbers(r"^99.0% +KLD: +([\d.]+)", printed)[0], rel=1e-3)


def test_hellaswag(peer, own, shared_data):
    data = shared_data / "evals/hellaswag_val_full.txt"
    printed = peer("-f", data, "--hellaswag", "--hellaswag-tasks", 30, "-c", 1024)
    found = own("hellaswag", data=data, limit=30)[1]["accuracy"]
    assert numbers(r"^\d+\t([\d.]+)%", printed) == running_percent(found)


def test_winogrande(peer, own, shared_data):
    data = shared_data / "evals/winogrande-debiased-eval.csv"
    printed = peer("-bf", data, "--winogrande", "--winogrande-tasks", 40)
    ours = [record["mean_logprobs"] for record in own("winogrande", data=data, limit=40)[0]]
    assert numbers(r"^\d+\t[\d.]+\t *(\S+) +(\S+)", printed) == pytest.approx(np.array(ours), abs=1e-3)


def test_binary_multiple_choice(peer, own, shared_data, tmp_path):
    items = [
        sample.item for sample in TASKS["arc"](data=str(shared_data / "evals/arc_easy_test.jsonl")).read()
    ]
    tasks = [(one.prompt, one.choices, [i in one.right for i in range(len(one.choices))]) for one in items]
    (data := tmp_path / "arc.bin").write_bytes(multiple_choice_bytes(tasks))
    printed = peer("-bf", data, "--multiple-choice", "--multiple-choice-tasks", 40, "-np", 8, "-c", 1024)
    found = own("multiple_choice", data=data, limit=40)[1]["accuracy"]
    assert numbers(r"^\d+\t([\d.]+)$", printed) == running_percent(found)
