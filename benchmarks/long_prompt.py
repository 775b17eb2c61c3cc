"""What it costs to refuse 8 MiB of text with four choices: python -m benchmarks.long_prompt"""

import json
import random
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from tests.support.cluster import Cluster
from tests.support.models import save_model
from tokenwire import limits
from tokenwire.settings import DEFAULT_MODEL

CONTEXT = 131_072
SIZE = limits.MESSAGE_BYTES - 1024


def megabytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) // 1024


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    texts = {
        "words": " ".join(random.Random(0).choices(words, k=SIZE // 4))[:SIZE],
        "one word": "a" * SIZE,
        "control tokens": "<|im_end|>" * (SIZE // 10),
    }
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "m"), tokenizer=tokenizer, max_position_embeddings=CONTEXT)
        with Cluster(folder, model) as cluster:
            gateway, worker = cluster.add_gateway(), cluster.add_worker()
            assert cluster.info(worker).context == CONTEXT
            for name, text in texts.items():
                cluster.wait_until_idle()
                Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # forgets the peak
                before, start = megabytes(worker.pid, "VmRSS"), time.perf_counter()
                body = {"messages": [{"role": "user", "content": text}], "n": 4}
                error = gateway.http.post("/v1/chat/completions", json=body).json()["error"]
                seconds = round(time.perf_counter() - start, 2)
                assert error["code"] == "context_length_exceeded", error
                cluster.wait_until_idle()
                growth = megabytes(worker.pid, "VmHWM") - before
                print(json.dumps({"text": name, "seconds": seconds, "worker_growth_mb": growth}))


if __name__ == "__main__":
    main()
