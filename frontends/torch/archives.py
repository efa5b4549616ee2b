"""An exported program as plain JSON, from a .pt2 file or from memory.

`torch.export.load` reads every weight, unpickles the sample inputs and evaluates the text of each
size. A plan needs none of that, so only the archive's JSON is read.
"""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from liverange.support.errors import FileError, LimitError
from liverange.support.protection import note_input

MAX_GRAPH_BYTES = 2**29
_REMEDY = "Save the program with torch.export.save."

Json = Mapping[str, Any]


class Archive(NamedTuple):
    module: Json
    """The graph and its signature, in torch.export's schema."""
    ranges: Json
    storages: Mapping[str, object]
    """By the name of a weight: what it has in common with those that are tied to it."""


def read_archive(path: Path) -> Archive:
    note_input(path)
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            graphs = [n for n in names if "/models/" in f"/{n}" and n.endswith(".json")]
            graphs += [n for n in names if n.endswith("serialized_exported_program.json")]
            if len(graphs) != 1:
                raise FileError(f"{path} holds {len(graphs)} exported programs, not one. {_REMEDY}")
            program = _json(archive, graphs[0])
            tables = (
                _json(archive, n)["config"] for n in names if n.endswith("weights_config.json")
            )
            storages = {
                name: (entry["path_name"], str(entry["tensor_meta"]))
                for table in tables
                for name, entry in table.items()
            }
        return Archive(program["graph_module"], program["range_constraints"], storages)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError, RuntimeError):
        raise FileError(f"{path} is no .pt2 archive, or is cut short. {_REMEDY}") from None


def archive_of(program: Any) -> Archive:
    from torch._export.serde import serialize

    serializer = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
    ranges = serialize.serialize_range_constraints(program.range_constraints)
    parts = serialize._dataclass_to_dict([serializer.serialize(program.graph_module), ranges])
    storages = {
        name: (weight.untyped_storage()._cdata, weight.storage_offset(), weight.shape)
        for name, weight in program.state_dict.items()
    }
    module, limits = json.loads(json.dumps(parts, cls=serialize.EnumEncoder))
    return Archive(module, limits, storages)


def _json(archive: zipfile.ZipFile, name: str) -> Any:
    if archive.getinfo(name).file_size > MAX_GRAPH_BYTES:
        raise LimitError(f"{name} has more than {MAX_GRAPH_BYTES:,} bytes, which is the limit.")
    return json.loads(archive.read(name))
