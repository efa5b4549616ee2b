"""PyTorch's CUDA build on the bare mock."""

SCRIPT = """
import torch
print(torch.cuda.get_device_name(), torch.cuda.get_device_capability(), torch.cuda.mem_get_info())
x = torch.empty(1024, 1024, 100, dtype=torch.uint8, device="cuda")
y = x + x
print(torch.cuda.max_memory_allocated())
try:
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print("full")
torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
w = torch.ones(64, 64, device="cuda", requires_grad=True)
torch.nn.functional.linear(w, w, w[0]).sum().backward()
print(tuple(w.grad.shape))
"""


def test_the_real_allocator_runs_on_the_device_described(on_mock):
    printed = on_mock(SCRIPT, DRY_GPU_BYTES=2**30, DRY_GPU_CC=75, DRY_GPU_NAME="Tesla T4")
    assert printed.splitlines() == [
        f"Tesla T4 (7, 5) ({2**30}, {2**30})",
        str(200 * 2**20),
        "full",
        "(64, 64)",
    ]
