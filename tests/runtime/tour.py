"""Each feature that moves pages or needs the host, once. Any mesh must give one device's results."""

from pathlib import Path

import numpy as np

from lamina import Batch

OPTIONS = {"precision": "exact", "context": 64, "max_sequences": 2, "spill_bytes": 1 << 22}
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def tour(llm, read, write):
    """Token ids and logits. It opens the saves in the folder `read`, once it has made those in `write`."""
    read, write, prompt = Path(read), Path(write), list(range(40, 62))
    first = llm.generate(prompt, **GREEDY)
    outs = [first, llm.generate([*prompt[:20], 9], **GREEDY)]
    llm.generate_batch([[token] * 60 for token in range(8)], max_tokens=1)  # the first prompt spills
    outs += [llm.generate(prompt, **GREEDY)]
    assert [out.timings.reused_tokens for out in outs] == [0, 20, 21]

    vectors = np.random.default_rng(0).normal(size=(3, llm.budget.width))
    own = [{"repetition_penalty": 2}, {"regex": "[a-f]{9}", "banned": "aa"}, {}, {"prompt": [5, *vectors]}]
    outs += llm.generate_batch([{"prompt": prompt[:7]} | one for one in own], **GREEDY)
    outs += llm.generate(prompt, n=3, seed=1, max_tokens=4, top_k=3)
    outs += llm.generate_batch([prompt, prompt[1:]], self_extend=2, self_extend_window=4, **GREEDY)
    llm.save(first, write / "completion")
    llm.clear_prefix_cache()
    outs += [llm.resume(llm.restore(read / "completion"), 4)]
    assert outs[-1].timings.reused_tokens == 27

    llm.decode(Batch(prompt, sequences=[0, 1]).add(vectors[0], sequences=1))
    llm.sequences.trim(1, 2, 6)
    llm.sequences.shift(1, -4, start=6)
    llm.sequences.save(1, write / "sequence")
    logits = llm.decode(Batch([7], 0).add(7, sequences=1))
    llm.sequences.restore(0, read / "sequence")
    logits = np.concatenate([logits, llm.decode(Batch([7], 0))])
    return {"ids": [out.token_ids for out in outs], "logits": logits.tolist()}
