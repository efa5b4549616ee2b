"""An ordinary training script, for `liverange dry-run`. It knows nothing of liverange."""

import argparse

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

parser = argparse.ArgumentParser()
parser.add_argument("--seq", type=int, default=2048)
args = parser.parse_args()

LLAMA_3_8B = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
model = AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for step in range(10_000):
    ids = torch.randint(LLAMA_3_8B.vocab_size, (1, args.seq)).cuda()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
        torch.save(model.state_dict(), "last.pt")
