"""What `dry-run` costs beyond the script's own imports, beside the script on the bare mock.

    python benchmarks/dry_runs.py [--steps 20]

It needs PyTorch's CUDA build and transformers. The script fine-tunes Llama 3 8B on 2,048 tokens.
Each figure is the CPU time of all processes, and the least of its runs.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

IMPORTS = "import os, torch\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
TRAINING = """
config = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
torch.set_default_dtype(torch.bfloat16)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
ids = torch.zeros(1, 2048, dtype=torch.long, device="cuda")
for _ in range({steps}):
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def cpu_seconds(command: list[str], source: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(f"{source}os._exit(0)\n", "utf-8")
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([*command, str(script)], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    training = IMPORTS + TRAINING.format(steps=args.steps)
    dry_run = [str(Path(sys.executable).with_name("liverange")), "dry-run", "--device", "h100-80gb"]
    works = {
        "The imports alone": ([sys.executable], IMPORTS),
        "The bare mock": ([sys.executable, "-m", "liverange.frontends.dry_run.mock"], training),
        "`dry-run`": (dry_run, training),
    }
    times = {name: min(cpu_seconds(*w) for _ in range(args.runs)) for name, w in works.items()}
    imports, bare, _ = times.values()
    print("| Work | CPU time | Beyond the imports | Over the bare mock |\n|---|--:|--:|--:|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds:.1f} s | {seconds - imports:.1f} s | {seconds / bare:.2f} |")


if __name__ == "__main__":
    main()
