"""Commands as lines that a shell takes word for word."""

import shlex
from collections.abc import Iterable, Sequence


def command(start: str, arguments: Iterable[Sequence[object]]) -> str:
    """`start` is our own text. Each argument is quoted, and stands on a line with its values."""
    lines = (shlex.join(map(str, words)) for words in arguments)
    return " \\\n    ".join((start, *lines))


def environment(allocator: str | None) -> str:
    is_expandable = allocator == "expandable"
    return "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True " if is_expandable else ""


def torchrun(devices: int, per_node: int) -> str:
    """Every node runs the same line, and all have as many processes."""
    each = max(count for count in range(1, per_node + 1) if devices % count == 0)
    if each == devices:
        return f"torchrun --standalone --nproc-per-node {devices}"
    return (
        f"torchrun --nnodes {devices // each} --nproc-per-node {each} --rdzv-backend c10d "
        '--rdzv-endpoint "$MASTER_ADDR:29400"'
    )
