"""Training and generation take turns on the same devices, as in reinforcement learning.

python examples/train_and_generate.py HuggingFaceTB/SmolLM2-135M-Instruct /tmp/trained

Each round, muster samples some continuations and goes to sleep. torch trains on the best of them, which here is the one
with the fewest different tokens. muster then takes the new weights and wakes.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import muster

PROMPT = [11, 22, 33, 44]
SAMPLES, TOKENS = 4, 12


def main() -> None:
    parser = argparse.ArgumentParser(description="Alternate generation with training steps.")
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="for the trained weights")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with muster.launch(flags.model, port=0, max_total_tokens=1024) as deployment:
        for number in range(flags.rounds):
            samples = deployment.generate([PROMPT] * SAMPLES, max_tokens=TOKENS, temperature=1, ignore_eos=True)
            best = min((sample.token_ids for sample in samples), key=lambda tokens: len(set(tokens)))
            deployment.sleep(drop_weights=True)

            tokens = torch.tensor([[*PROMPT, *best]], device=device)
            loss = model.to(device)(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            model.cpu().save_pretrained(flags.folder)
            torch.cuda.empty_cache()

            deployment.update_weights(flags.folder)
            deployment.wake()
            print(f"round {number}: loss {loss.item():.4f}")
        greedy = deployment.generate(PROMPT, max_tokens=TOKENS, temperature=0, ignore_eos=True)
        print("greedy:", list(greedy.token_ids))


if __name__ == "__main__":
    main()
