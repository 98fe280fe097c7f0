"""Record transformers' float32 logits for every variant. Needs torch and transformers:

cd tests && python -m recorded.record
"""

import tempfile

import numpy as np
import torch
import transformers

from recorded.variants import POSITIONS, RECORDING, VARIANTS, token_ids, write_folder


def record(name):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            write_folder(name, folder),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        assert not any(report.values()), report
        return model(torch.tensor(token_ids())[None]).logits[0].numpy()[POSITIONS]


if __name__ == "__main__":
    logits = {name: record(name) for name in VARIANTS}
    np.savez(RECORDING, transformers_version=transformers.__version__, **logits)
    for name, values in logits.items():
        print(f"{name}: differs from plain by up to {np.abs(values - logits['plain']).max():.2f}")
