"""How far `--quantize int8` is from stock float32, scored as llama-perplexity scores a GGUF file.

python -m benchmarks.divergence TEXT_FILE
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenwire.settings import DEFAULT_MODEL, HardwareSettings
from tokenwire_workers.backends.fused import Fused
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.loading.hardware import Hardware

CHUNK = 512
SCORED = slice(CHUNK // 2, -1)  # each has at least half a chunk before it


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chunks", type=int, default=40)
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text("utf-8"))
    if len(tokens) < options.chunks * CHUNK:
        raise SystemExit(f"the text has only {len(tokens) // CHUNK} chunks of {CHUNK} tokens")
    stock = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    hardware = Hardware(HardwareSettings(device="cpu", quantize="int8"))
    fused = Fused(stock.requires_grad_(False), hardware, CHUNK)
    torch.set_num_threads(hardware.threads)
    divergences, agreements = [], []
    for start in range(0, options.chunks * CHUNK, CHUNK):
        ids = tokens[start : start + CHUNK]
        expected = stock(torch.tensor([ids])).logits[0, SCORED].log_softmax(-1)
        chunk = Chunk(0, ids, 0, list(range(CHUNK // PAGE)), CHUNK)
        found = fused.forward([chunk])[SCORED].log_softmax(-1)
        divergences.append((expected.exp() * (expected - found)).sum(-1))
        agreements.append(expected.argmax(-1) == found.argmax(-1))
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float()
    error = divergence.std() / len(divergence) ** 0.5
    print(f"{len(divergence)} tokens: mean KL divergence {divergence.mean():.6f} ± {error:.6f}")
    print(f"the same top token for {agreement.mean():.2%}")


if __name__ == "__main__":
    main()
