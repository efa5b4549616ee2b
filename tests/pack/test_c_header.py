import shutil
import subprocess

import pytest

import liverange as lr

from support.onnx_text import model_of

COMPILER = shutil.which("cc")
needs_compiler = pytest.mark.skipif(COMPILER is None, reason="no C compiler")
STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror")
AWKWARD = ["a.b", "a/b", "a_b_2", "*/ x /*", 'q"\\', "new\nline", "??/", "层1", "%s{0}", "...", "7"]
PROGRAM = r"""
#include <inttypes.h>
#include <stdio.h>
#include "{stem}.h"
#include "{stem}.h"
int main(void) {{
    const {prefix}_arena_entry *entry = {prefix}_arena_entries();
    printf("%" PRIu64 "%c", {shown}, 0);
    for (; entry->name; entry++)
        printf("%s %" PRIu64 " %" PRIu64 "%c", entry->name, entry->offset, entry->size, 0);
    return 0;
}}
"""


def printed(folder, arena, stem, prefix, shown):
    arena.save(folder / f"{stem}.h")
    (folder / "main.c").write_text(PROGRAM.format(stem=stem, prefix=prefix, shown=shown))
    subprocess.run([COMPILER, *STRICT, "main.c", "-o", "main"], cwd=folder, check=True)
    output = subprocess.run([folder / "main"], capture_output=True, check=True).stdout
    return output.decode().split("\0")[:-1]


@needs_compiler
def test_awkward_names_and_large_sizes_come_back_from_c(tmp_path):
    arena = lr.pack([(name, 0, 1, 2**60 + index) for index, name in enumerate(AWKWARD)])
    figure, *entries = printed(tmp_path, arena, "my-net", "my_net", "MY_NET_OFFSET_A_B_3")
    assert entries == [f"{b.id} {b.offset} {b.size}" for b in arena.buffers]
    assert int(figure) == arena.buffers[1].offset


@needs_compiler
def test_every_tensor_of_a_shared_buffer_has_an_entry(tmp_path):
    model = model_of("g (float[2, 8] x) => (float[2, 8] y) { r = Relu(x) y = Flatten(r) }")
    lines = printed(tmp_path, lr.pack(model), "3d", "lr_3d", "LR_3D_ARENA_BYTES")
    assert lines == ["64", "x 0 64", "r 0 64", "y 0 64"]


@needs_compiler
def test_an_empty_arena_compiles(tmp_path):
    assert printed(tmp_path, lr.pack([]), "none", "none", "NONE_ARENA_BYTES") == ["0"]


def test_an_arena_past_64_bits_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(lr.LimitError, match="64 bits"):
        lr.pack([(0, 1, 2**64)], save=tmp_path / "arena.h")
    assert not list(tmp_path.iterdir())
