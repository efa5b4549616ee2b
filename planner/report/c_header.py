"""An arena as a header for C99 or C++. No name from a model can end its string or start code."""

import re
from collections.abc import Iterable, Iterator

from liverange.report.plan import given_sizes
from liverange.results.arena import Arena, PlacedBuffer
from liverange.support.errors import LimitError

_TEMPLATE = """\
/* Written by liverange pack. Offsets and sizes are in bytes.
 * They hold only if the steps run in the planned order, at the planned dimensions. */
#ifndef {NAME}_ARENA_H
#define {NAME}_ARENA_H

#include <stddef.h>
#include <stdint.h>

#define {NAME}_ARENA_PLAN {plan}
#define {NAME}_ARENA_BYTES UINT64_C({height})
#define {NAME}_ARENA_ALIGN UINT64_C({align})
#define {NAME}_ARENA_ENTRIES {count}

{offsets}
/* The buffer that a name lives in. It is in use from step lower up to, but not at, step upper. */
typedef struct {{
    const char *name;
    uint64_t offset, size;
    int64_t lower, upper;
}} {name}_arena_entry;

/* {NAME}_ARENA_ENTRIES entries, and then one whose name is NULL. */
static inline const {name}_arena_entry *{name}_arena_entries(void) {{
    static const {name}_arena_entry entries[] = {{
{entries}        {{NULL, 0, 0, 0, 0}}
    }};
    return entries;
}}

#endif
"""


def c_header(arena: Arena, stem: str) -> str:
    """Every identifier starts with `stem`, so that a program can include several arenas."""
    times = (abs(time) for buffer in arena.buffers for time in (buffer.lower, buffer.upper))
    if max(arena.arena_bytes or 0, arena.align) >= 2**64 or max(times, default=0) >= 2**63:
        raise LimitError("this arena's figures do not fit C's 64 bits. Save it as CSV or JSON.")
    prefix = _identifier(stem)
    prefix = prefix if prefix[:1].isalpha() else f"LR_{prefix}".rstrip("_")
    rows = [(name, buffer) for buffer in arena.buffers for name in buffer.tensors or [buffer.id]]
    macros = _distinct(_identifier(name) for name, _ in rows)
    return _TEMPLATE.format(
        NAME=prefix,
        name=prefix.lower(),
        plan=_string(_assumptions(arena)),
        height=arena.arena_bytes,
        align=arena.align,
        count=len(rows),
        offsets="".join(
            f"#define {prefix}_OFFSET_{macro} UINT64_C({buffer.offset})\n"
            for macro, (_, buffer) in zip(macros, rows)
        ),
        entries="".join(_entry(name, buffer) for name, buffer in rows),
    )


def _assumptions(arena: Arena) -> str:
    if (plan := arena.plan) is None:
        return arena.name
    dims = given_sizes(plan)
    return ", ".join([arena.name, f"target {plan.target}", f"{plan.order} order", *dims])


def _entry(name: str, buffer: PlacedBuffer) -> str:
    figures = f"{buffer.offset}u, {buffer.size}u, {buffer.lower}, {buffer.upper}"
    return f"        {{{_string(name)}, {figures}}},\n"


def _identifier(name: str) -> str:
    return re.sub("[^A-Za-z0-9]+", "_", name).strip("_").upper()


def _distinct(names: Iterable[str]) -> Iterator[str]:
    """A repeat gets _2, _3 and so on, but never the name that another has by right."""
    wanted = [name or "UNNAMED" for name in names]
    reserved = set(wanted)
    last_number: dict[str, int] = {}
    for name in wanted:
        number = last_number.get(name, 0) + 1
        while number > 1 and f"{name}_{number}" in reserved:
            number += 1
        last_number[name] = number
        yield name if number == 1 else f"{name}_{number}"


def _string(text: str) -> str:
    """UTF-8, with octal escapes: they have a fixed length. `?` could start a trigraph."""
    data = text.encode("utf-8", "replace")
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda byte: b"\\%03o" % byte[0][0], data)
    return f'"{escaped.decode()}"'
