"""lm-evaluation-harness's own HTTP client."""

import pytest

import lamina
from server.servers import served

pytestmark = pytest.mark.oracle
pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.openai_completions import LocalCompletionsAPI  # noqa: E402

PAIRS = [
    ("The capital of Sweden is", " Stockholm"),
    ("The capital of Sweden is", " Oslo, or so they say"),
    ("Question: what is 2 + 2?\nAnswer:", " 4"),
    ("Smörgåsbord", " 🥪 och öl"),
]


@pytest.mark.parametrize("backend", ["huggingface", "remote"])
def test_local_completions_gets_the_python_apis_results(smol_folder, backend):
    with lamina.load(smol_folder, quantize="Q8_0", context=256) as llm, served(llm) as server:
        client = LocalCompletionsAPI(
            base_url=f"{server.url}/v1/completions",
            model=str(smol_folder),
            tokenizer_backend=backend,
            batch_size=3,
        )
        scores = client.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in PAIRS])
        wanted = llm.score_batch(PAIRS)
        assert scores == [(pytest.approx(one.logprob, abs=1e-12), one.is_greedy) for one in wanted]
        assert {one.is_greedy for one in wanted} == {True, False}
        asked = Instance("generate_until", {}, (PAIRS[0][0], {"until": ["."], "max_gen_toks": 12}), 0)
        assert client.generate_until([asked]) == [llm.generate(PAIRS[0][0], stop=".", temperature=0).text]
