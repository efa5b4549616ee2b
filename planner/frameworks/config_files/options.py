"""A DeepSpeed config and an Accelerate config, alone or together, as options of training."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from liverange.frameworks.base import ENGINE_OPTIONS
from liverange.frameworks.config_files.accelerate import Launcher, located, read_accelerate
from liverange.frameworks.config_files.deepspeed import deepspeed_options, read_deepspeed
from liverange.frameworks.config_files.entries import Entries, Settings
from liverange.support.errors import UsageError
from liverange.support.options import as_flag

ONE_RANK = "is taken to be one rank's. For more, add --dp N."


def options_from_files(
    deepspeed_config: Settings | None,
    accelerate_config: Settings | None,
    given: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], list[str]]:
    """The keywords of `train` that the files stand for, and notes on all that is not followed.

    `given` has the user's own options, each in its one spelling. They win, so they are not among
    the keywords, and what follows from them does so, as `dp` does from the processes and `tp`.
    """
    given = {name: value for name, value in (given or {}).items() if value is not None}
    found: dict[str, Any] = {}
    notes: list[str] = []
    launcher = file = None
    if accelerate_config is not None:
        launcher = Launcher(read_accelerate(accelerate_config), given).read()
        found, notes = _said(launcher.options), launcher.notes
        deepspeed_config = _deepspeed_beside(launcher, deepspeed_config)
    if deepspeed_config is not None:
        file = read_deepspeed(deepspeed_config)
        own, own_notes = deepspeed_options(file, given, found.get("zero", 0))
        if own["precision"] == "fp32" and launcher and launcher.is_half:
            del own["precision"]
        found, notes = found | _said(own), [*notes, *own_notes]
    if given.get("framework", "deepspeed") != "deepspeed":
        found = {name: value for name, value in found.items() if name not in ENGINE_OPTIONS}
    if launcher and launcher.devices:
        found["dp"] = _data_parallel(launcher, found | given)
    if file:
        notes += _complete_batch(file, found, given)
    if "precision" not in given:
        notes += _precision_notes(found, launcher)
    if replaced := [as_flag(n, v) for n, v in found.items() if given.get(n, v) != v]:
        notes.append(f"your options take the place of the files' {' '.join(replaced)}.")
    return {name: value for name, value in found.items() if name not in given}, notes


def _said(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _deepspeed_beside(launcher: Launcher, source: Settings | None) -> Settings | None:
    if source is not None and launcher.kind in ("fsdp", "megatron_lm"):
        raise UsageError(
            f"{launcher.file.name} is for {launcher.kind.upper()}, which does not run with "
            "DeepSpeed. Leave out one of the two files."
        )
    if source is None and launcher.deepspeed_file:
        return located(launcher.deepspeed_file, launcher.file.name)
    return source


def _data_parallel(launcher: Launcher, options: Mapping[str, Any]) -> int:
    each = math.prod(options.get(name, 1) for name in ("tp", "pp", "cp"))
    replicas, spare = divmod(launcher.devices or 1, each)
    if spare and "dp" not in options:
        raise UsageError(
            f"{launcher.file.name} has {launcher.devices:,} processes, which is no multiple of "
            f"tp * pp * cp = {each:,}. Change one of those, or give --dp."
        )
    return int(replicas or 1)


def _complete_batch(file: Entries, found: dict[str, Any], given: dict[str, Any]) -> Iterator[str]:
    """The global batch is the product of three options, so it gives one that is missing."""
    if (total := file.count("train_batch_size")) is None:
        return
    names = ("batch", "microbatches", "dp")
    # The file's own micro-batch says how many ranks it is for, whatever the user's is.
    known = found if {"batch", "microbatches"} <= found.keys() else found | given
    rest, spare = divmod(total, math.prod(known.get(name, 1) for name in names))
    missing = [name for name in names if name not in known]
    if missing and not spare:
        found[missing[0]] = rest
    options = found | given
    if missing[1:] and "dp" in missing and not spare:
        yield f"train_batch_size in {file.name} {ONE_RANK}"
    if (planned := math.prod(options.get(name, 1) for name in names)) == total:
        return
    said = f"train_batch_size in {file.name} is {total:,}"
    if "batch" in options:
        yield f"the global batch is {planned:,}, but {said}."
    else:
        yield f"{said}, which is no multiple of {planned:,}. Add --batch N."


def _precision_notes(found: Mapping[str, Any], launcher: Launcher | None) -> Iterator[str]:
    """The script has a say in the precision, and is not read."""
    if found.get("precision") == "fp32":
        yield (
            "the DeepSpeed config enables neither bf16 nor fp16, so this is fp32. If the script "
            "enables one, add --precision mixed."
        )
    elif launcher is None or "precision" in found:
        return
    elif not launcher.is_half and (found["framework"] == "trainer" or not launcher.deepspeed_file):
        yield (
            f"{launcher.file.name} sets no 16-bit mixed_precision, so the script is taken to turn "
            "bf16 on. If it does not, add --precision fp32."
        )
    elif found["framework"] == "trainer" and not found.get("zero"):
        yield "the model is taken to be loaded in bf16. If it is in fp32, add --precision autocast."
