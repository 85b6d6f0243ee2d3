"""python -m benchmarks.trained [SECONDS]: trains a small sparse model on a GPU, then compares muster with transformers.

The text is the bytes of Python's standard library. muster gets the weights in FP8, and transformers the same values in
float32. Only tokens beyond the top-k length are scored, in files that the model has not seen. Nothing is kept.
"""

import gc
import json
import math
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from benchmarks.speculation import always_drafting, serve
from benchmarks.trained.model import CONFIG, CONTEXT, LAYERS, TOPK, Model
from muster.bench.step.timing import Bench
from muster.configs.options import load_settings
from muster.kernels.layers.interface import FP8_BLOCK, FP8_MAX, dequantize
from muster.protocol.requests import Sampling, Submit
from muster.workers.scheduling.scheduler import Scheduler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, RATE, TEXTS, REPLY = 2, 2e-3, 16, 200
HELD_OUT = 20  # one file in this many
UNQUANTIZED = ("embed_tokens", "lm_head", ".gate.", "weights_proj", "eh_proj")
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK] * 2}


def corpus() -> tuple[Tensor, Tensor]:
    """Bytes to train on, and [TEXTS, CONTEXT] to score."""
    files = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    texts = [file.read_bytes() for file in files if not {"site-packages", "test", "encodings"} & set(file.parts)]
    held_out = bytearray().join(texts[::HELD_OUT])
    del texts[::HELD_OUT]
    seen, unseen = (torch.frombuffer(each, dtype=torch.uint8).long() for each in (bytearray().join(texts), held_out))
    return seen.to(DEVICE), unseen.unfold(0, CONTEXT, len(unseen) // (TEXTS + 1))[:TEXTS].to(DEVICE)


def train(text: Tensor, seconds: float) -> Model:
    torch.manual_seed(0)
    model, windows = Model().to(DEVICE), text.unfold(0, CONTEXT + 2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    began, steps = time.monotonic(), 0
    while (done := (time.monotonic() - began) / seconds) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = RATE * min(steps / 50, 1, 2 * (1 - done))
        with torch.autocast(DEVICE, torch.bfloat16):
            following, second, indexers = model(windows[torch.randint(len(windows), (BATCH,), device=DEVICE)])
        optimizer.zero_grad()
        (following + 0.3 * second + indexers).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    print(f"trained for {steps} steps on {len(text):,} bytes, to a loss of {following.item():.3f}", flush=True)
    return model


def write(model: Model, fp8: Path, exact: Path) -> None:
    stored, values = {}, {}
    for name, tensor in model.state_dict().items():
        stored[name] = values[name] = tensor.bfloat16().float()
        if tensor.ndim == 2 and not any(part in name for part in UNQUANTIZED):
            scale = functional.max_pool2d(tensor.abs()[None], FP8_BLOCK, ceil_mode=True)[0] / FP8_MAX
            stored[name] = dequantize(tensor, 1 / scale, (FP8_BLOCK,) * 2).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], values[name] = scale, dequantize(stored[name], scale, (FP8_BLOCK,) * 2)
    values = {name: tensor for name, tensor in values.items() if f"layers.{LAYERS}." not in name}
    for folder, tensors, config in ((fp8, stored, CONFIG | {"quantization_config": FP8}), (exact, values, CONFIG)):
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def by_transformers(folder: Path, texts: Tensor, topk: int) -> np.ndarray:
    """The log-probabilities of the tokens beyond the top-k length."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "index_topk": topk}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)
    logits = torch.cat([model(text[None]).logits[0, TOPK:-1] for text in texts])
    return -functional.cross_entropy(logits, texts[:, TOPK + 1 :].flatten(), reduction="none").cpu().numpy()


def by_muster(folder: Path, texts: Tensor, **options: object) -> np.ndarray:
    bench, sampling = started(folder, **options), Sampling(max_tokens=1, prompt_logprobs=0, scored_from=TOPK + 1)
    requests = [Submit(number, text, sampling) for number, text in enumerate(texts.tolist())]
    scores = {
        token.request: token.scores for step in serve(bench, Scheduler(bench.capacity), requests) for token in step
    }
    return np.frombuffer(b"".join(scores[number] for number in sorted(scores)), np.float32)[::2]


def report_drafts(folder: Path, texts: Tensor) -> None:
    bench = started(folder, speculative_algorithm="nextn")
    for temperature in (0.0, 1.0):
        scheduler = always_drafting(bench)
        requests = [
            Submit(number, text[: 2 * TOPK], Sampling(max_tokens=REPLY, temperature=temperature, seed=number))
            for number, text in enumerate(texts.tolist())
        ]
        runs = sum(len({token.request for token in step}) for step in serve(bench, scheduler, requests))
        print(
            f"at temperature {temperature:g}: {scheduler.accepted} of {scheduler.drafted} drafts accepted, "
            f"{len(texts) * REPLY / runs:.2f} tokens a step"
        )


def started(folder: Path, **options: object) -> Bench:
    gc.collect()
    return Bench(load_settings({"model": str(folder), "max_total_tokens": TEXTS * CONTEXT} | options), (), ())


def main(seconds: str = "120") -> None:
    seen, texts = corpus()
    with tempfile.TemporaryDirectory() as scratch:
        fp8, exact = Path(scratch, "fp8"), Path(scratch, "exact")
        write(train(seen, float(seconds)), fp8, exact)
        wanted = by_transformers(exact, texts, TOPK)
        found = {
            "transformers": wanted,
            "transformers, attending to everything": by_transformers(exact, texts, CONTEXT),
            "muster": by_muster(fp8, texts),
            "muster, through its decode kernels": by_muster(fp8, texts, chunked_prefill_size=128),
        }
        for name, logprobs in found.items():
            print(
                f"{name}: perplexity {math.exp(-logprobs.mean()):.4f} ({math.expm1((wanted - logprobs).mean()):+.3%}), "
                f"mean gap in log-probability {np.abs(wanted - logprobs).mean():.4f}"
            )
        report_drafts(fp8, texts)


if __name__ == "__main__":
    main(*sys.argv[1:])
