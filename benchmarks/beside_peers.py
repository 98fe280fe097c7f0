"""Time Lamina beside llama.cpp and ik_llama.cpp, on many types, shapes, lengths and interfaces.

    python benchmarks/beside_peers.py LLAMA_CPP_PROGRAMS MODELS --ik IK_LLAMA_CPP_PROGRAMS --data EVAL_DATA

MODELS holds smol-Q8_0.gguf, which is SmolLM2-135M-Instruct. The seeded models that it lacks, 7 GB, are
written there. No row reuses a prefix or drafts. Use a quiet machine. On two cores it all takes over an hour.
"""

import argparse
import dataclasses
import functools
import statistics
from pathlib import Path

import numpy as np
import servers
import whole_processes
from limits import Limits
from peers import Peer, Table, run

import lamina
from lamina.evals import speed
from lamina.evals.family_shapes import FAMILY_LAYOUTS, seeded_checkpoint
from lamina.evals.speed import Case
from lamina.loading.writing import write_gguf
from lamina_ops import Backend

TYPES = "Q2_K Q3_K Q4_K Q5_K Q6_K Q4_0 Q5_0 Q8_0 IQ4_XS MXFP4 F16 BF16 IQ2_XXS".split()  # noqa: SIM905
PREFILL, DECODE, BATCH = Case("prefill", 512), Case("decode", 64), Case("decode", 32, 16, 16)
SHORT_TOKENS, SHORT_RUNS = 128, 5  # a prompt this short is timed several times in a turn


@dataclasses.dataclass
class Suite:
    """Each public method is a section."""

    table: Table
    limits: Limits
    folder: Path
    data: Path | None
    loading: dict[str, object]
    chosen_types: list[str]
    groups: list[str]

    def shapes(self) -> None:
        for model in self._model("1b"), self._small, self._model("8b-eighth"):
            self._time(model, PREFILL, DECODE, BATCH)

    def types(self) -> None:
        for type in self.chosen_types:
            self._time(self._model("1b-quarter", type), PREFILL, DECODE)

    def families(self) -> None:
        for group in self.groups:
            self._time(self._model(group), PREFILL, DECODE)

    def sequences(self) -> None:
        self._time(self._model("1b-quarter"), *(Case("decode", 32, count, 7) for count in (2, 3, 5, 64)))

    def lengths(self) -> None:
        prompts = [Case("prefill", tokens) for tokens in (7, 100, 4000)]
        self._time(self._model("1b-quarter"), *prompts, Case("decode", 32, depth=8192))

    def start_up(self) -> None:
        whole_processes.start_up(self.table, self._model("1b"), self.loading)

    def http(self) -> None:
        servers.compare(self.table, self._small, self.loading)

    def evals(self) -> None:
        if self.data:
            whole_processes.evals(self.table, self._small, self.data, self.loading)

    @property
    def _small(self) -> Path:
        return self.folder / "smol-Q8_0.gguf"

    def _model(self, layout: str, type: str = "Q4_K_M") -> Path:
        if not (path := self.folder / f"{layout}-{type}.gguf").exists():
            checkpoint = seeded_checkpoint(layout, type)
            write_gguf(path, checkpoint.metadata, checkpoint.tensors)
        return path

    def _time(self, model: Path, *cases: Case) -> None:
        random = np.random.default_rng(0)
        with lamina.load(model, **self.loading, **speed.room_for(list(cases))) as llm:
            for case in cases:
                speed.time_once(
                    llm, dataclasses.replace(case, depth=min(case.depth, 512)), random
                )  # compiles
                self.table.compare(
                    f"{model.stem}, {_described(case)}",
                    functools.partial(_own_rate, llm, case, random),
                    functools.partial(_peer_rate, model, case),
                    functools.partial(self.limits.share, llm, case),
                )


def _described(case: Case) -> str:
    if case.test == "prefill":
        return f"prefill {case.tokens}"
    return f"{case.sequences} sequences" if case.sequences > 1 else f"decode at {case.depth}"


def _runs(case: Case) -> int:
    return SHORT_RUNS if case.test == "prefill" and case.tokens <= SHORT_TOKENS else 1


def _own_rate(llm: lamina.LLM, case: Case, random: np.random.Generator) -> float:
    return statistics.median(speed.time_once(llm, case, random) for _ in range(_runs(case)))


def _peer_rate(model: Path, case: Case, peer: Peer, setting: str) -> float:
    output, column = (case.tokens, "S_TG t/s") if case.test == "decode" else (1, "S_PP t/s")
    context = max(512, case.sequences * (case.prompt_tokens + output + 256))
    prompts = ",".join([str(case.prompt_tokens)] * _runs(case))
    lengths = "-npp", prompts, "-ntg", output, "-npl", case.sequences, "-c", context
    lines = run(*peer.command("llama-batched-bench", model, setting, *lengths)).splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines if line[:1] == "|")
    return statistics.median(float(row[header.index(column)]) for row in rows)


def main() -> None:
    sections = [name for name, value in vars(Suite).items() if callable(value) and name[0] != "_"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path, help="has llama-batched-bench, -perplexity and -server")
    parser.add_argument("models", type=Path)
    parser.add_argument("--ik", type=Path, help="has ik_llama.cpp's llama-batched-bench and -perplexity")
    parser.add_argument("--data", type=Path, help=f"has {', '.join(whole_processes.FILES)}")
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--groups", nargs="+", choices=FAMILY_LAYOUTS, default=list(FAMILY_LAYOUTS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--implementation", help="such as avx2, beside peers that were built for it")
    arguments = parser.parse_args()

    backend = Backend.choose(arguments.implementation, threads=arguments.threads)
    limits, threads = Limits(backend), backend.threads
    print(
        f"{backend}\nReads {limits.meter.measure() / 1e9:.0f} GB/s. Int8 peak {limits.peak / 1e9:.0f} G/s.\n"
    )
    peers = [Peer("llama.cpp", arguments.programs, threads, ("-fa on", "-fa off"))]
    if arguments.ik:
        peers.append(Peer("ik_llama.cpp", arguments.ik, threads, ("-fa on", "-fa on -rtr")))
    loading = {"threads": threads, "implementation": backend.implementation}
    table = Table(peers, arguments.turns)
    suite = Suite(table, limits, arguments.models, arguments.data, loading, arguments.types, arguments.groups)
    for section in arguments.sections:
        getattr(suite, section)()


if __name__ == "__main__":
    main()
