"""Which format of Llama 3.1 8B serves 8 sequences of 8,192 tokens on a 24 GB card?

python examples/serving.py
"""

import liverange as lr

GIB = 2**30
REQUESTS = {"batch": 8, "seq": 8192, "device": "rtx4090-24gb"}


def main() -> None:
    plan = lr.serve("llama-3.1-8b", chunk=2048, **REQUESTS)
    for row in plan.precisions:
        verdict = "fits" if row.fits else "does not fit"
        print(f"{row.weights}: {row.peak_bytes / GIB:.1f} GiB {verdict}; max batch {row.max_batch}")

    pool = lr.serve("llama-3.1-8b", kernels="vllm", weights="fp8", utilization=0.9, **REQUESTS)
    print(f"With fp8 weights, vLLM's pool would hold {pool.kv_capacity_tokens:,} tokens.")


if __name__ == "__main__":
    main()
