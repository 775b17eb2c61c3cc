"""An embedding or reranking model. sentence-transformers knows its pooling, layers and prompts."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer

from tokenwire.errors import SetupError, invalid
from tokenwire.jobs import Kind
from tokenwire.pieces import Piece
from tokenwire.settings import WorkerSettings
from tokenwire_workers.backends.packed_linear import PackedLinear
from tokenwire_workers.embedding.reader import Reader, Row
from tokenwire_workers.embedding.recognition import read_json
from tokenwire_workers.kernels.cpu.linear import pack
from tokenwire_workers.loading.hardware import Hardware
from tokenwire_workers.loading.metadata import source_of

Values = NDArray[np.float32]

# A query may have to wait for one pass. On two cores, this many multiply-adds take 0.2 s.
_CPU_PASS_WORK = 10**10
_CPU_PASS_TOKENS = (128, 1024)
_GPU_PASS_TOKENS = 16_384
_HALF_TOKENS = 256  # fewer would not repay a second walk through the layers


class Encoder:
    """Turns rows of tokens into a vector each, or for a reranker into a logit each."""

    def __init__(self, settings: WorkerSettings, kind: Kind) -> None:
        name, hardware = settings.model[0], Hardware(settings)
        if hardware.int8 or hardware.split_context:
            setting = "--quantize" if hardware.int8 else "TOKENWIRE_SPLIT_CONTEXT"
            raise SetupError(f"{setting} is only for models that generate")
        self.name, self.kind = settings.served_name or name, kind
        self.slots, self.device = hardware.max_batch, hardware.device
        self.is_sound = hardware.is_sound
        try:
            # Half precision would move a vector by more than rounding, so it must be asked for.
            dtype = torch.float32 if settings.dtype == "auto" else hardware.dtype
            self._model = _load(name, kind, hardware.device, dtype)
            self.fingerprint = _checked_fingerprint(self._model, name, kind)
        except Exception as error:  # the library, transformers and the hub each have their own
            reason = (str(error).strip() or type(error).__name__).splitlines()[0][:500]
            raise SetupError(f"can't load model {name}: {reason}") from None
        self.reader = Reader(self._model, settings)
        layers = (each for each in self._model.modules() if isinstance(each, torch.nn.Linear))
        affordable = _CPU_PASS_WORK // max(1, sum(layer.weight.numel() for layer in layers))
        default = np.clip(affordable, *_CPU_PASS_TOKENS) if hardware.is_cpu else _GPU_PASS_TOKENS
        self.pass_tokens = settings.prefill_tokens or int(default)
        self._halves: ThreadPoolExecutor | None = None
        if hardware.is_cpu and settings.backend != "plain":
            _pack(self._model[0], hardware)
            self._halves = ThreadPoolExecutor(2, "half") if hardware.threads > 1 else None
        trial = Piece(inputs=["a"], query="a" if kind == "rerank" else None, truncation="auto")
        try:
            (values,) = self.run(self.reader.read(trial))
        except Exception as error:  # such as a layer that reads the weight of a packed one
            advice = "; try TOKENWIRE_BACKEND=plain" if settings.backend != "plain" else ""
            raise SetupError(f"can't serve model {name}: {error!r}{advice}") from None
        if not np.isfinite(values).all():
            raise SetupError(f"can't serve model {name}: its outputs are not finite")
        self.size = len(values)
        if kind == "rerank" and self.size != 1:
            raise SetupError(f"can't serve model {name}: it has {self.size} labels, a reranker one")

    def check(self, piece: Piece) -> None:
        """Checkpoints state that they can be cut in the two fields that vLLM reads."""
        config, wanted = self._model[0].config, piece.dimensions
        trained = getattr(config, "matryoshka_dimensions", None) or []
        if wanted is None or wanted == self.size or (wanted in trained and wanted < self.size):
            return
        if trained:
            reason = f"was trained for {', '.join(map(str, trained))}"
        elif not getattr(config, "is_matryoshka", False):
            reason = f"was not trained for shorter vectors than its {self.size}"
        elif wanted > self.size:
            reason = f"has at most {self.size}"
        else:
            return
        raise invalid(f"dimensions: {self.name} {reason}, got {wanted}", "dimensions")

    def shorten(self, values: Values, dimensions: int | None) -> Values:
        if dimensions in (None, self.size):
            return values
        return torch.nn.functional.normalize(torch.from_numpy(values[:, :dimensions])).numpy()

    def run(self, rows: list[Row]) -> Values:
        """One pass, over rows that have the same `shared`."""
        half = len(rows) // 2
        if not self._halves or half * rows[0].length < _HALF_TOKENS:
            return self._forward(rows)
        # Only products use every core. So while one half attends, the other multiplies.
        return np.concatenate([*self._halves.map(self._forward, (rows[:half], rows[half:]))])

    @torch.inference_mode()
    def _forward(self, rows: list[Row]) -> Values:
        features: dict[str, Any] = dict(rows[0].shared)
        for name, padded in self.reader.pad(rows).items():
            features[name] = torch.from_numpy(padded).to(self.device)
        output = self._model(features, task=features.pop("task"))
        if self.kind == "rerank":  # before the checkpoint's own activation, which may be none
            values = output["scores"].reshape(len(rows), -1)
        else:
            values = output["sentence_embedding"][:, : self._model.truncate_dim]
        return np.asarray(values.float().cpu(), "<f4")


def _load(name: str, kind: Kind, device: torch.device, dtype: torch.dtype) -> Any:
    load = SentenceTransformer if kind == "embed" else CrossEncoder
    model = load(source_of(name), device=str(device), model_kwargs={"dtype": dtype})
    first = model[0]
    # One that reads images would fetch an input that looks like an image's URL.
    if not isinstance(first, Transformer) or not set(model.modalities) <= {"text", "message"}:
        raise ValueError("its first module must be a Transformer that reads only text")
    if len(first.tokenizer) <= len(first.tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    return model.eval().requires_grad_(False)


def _pack(network: torch.nn.Module, hardware: Hardware) -> None:
    """Our kernel is faster than torch's, and waits for no thread that has lost its core."""
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is torch.nn.Linear:
                panels, outputs = pack(layer.weight), layer.out_features
                packed = PackedLinear(panels, outputs, layer.bias, hardware.thread_pool)
                packed.weight = torch.empty(0)  # T5 asks for its type
                setattr(parent, name, packed)
    hardware.leave_cores_to_kernels()


def _checked_fingerprint(model: Any, name: str, kind: Kind) -> str:
    """The library fills missing weights at random, and only transformers' own report names them."""
    network = model[0].model
    folder = (read_json(name, "modules.json") or [{"path": ""}])[0]["path"]
    _, report = type(network).from_pretrained(
        source_of(name), subfolder=folder, config=network.config, output_loading_info=True
    )
    unused = "pooler." if kind == "embed" else "\0"  # BERT's own, which many checkpoints leave out
    if missing := sorted(key for key in report["missing_keys"] if unused not in key):
        raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
    digest = hashlib.sha256(repr(sorted(model.prompts.items())).encode())
    for key, parameter in model.named_parameters():
        if unused not in key:
            data = parameter.contiguous().view(-1).view(torch.uint8).cpu().numpy()
            digest.update(zlib.crc32(data.data).to_bytes(4))
    return digest.hexdigest()[:32]
