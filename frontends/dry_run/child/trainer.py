"""transformers and TRL: `generate` runs to its longest, and the Trainer's worst steps come early.

A run that is cut short would miss the longest batch and the evaluation, which often set the peak.
So the second and third step get the longest rows, and one evaluation follows them. A run that ends
within the limit of steps is left as it is.
"""

import linecache
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from liverange.frontends.dry_run.child import findings, source_lines, stand_ins
from liverange.frontends.dry_run.child.patching import after_import, wrap
from liverange.frontends.dry_run.child.recorder import Recorder
from liverange.frontends.dry_run.recording import Effect, Finding

_SCAN_SECONDS = 5
_UNFINISHED = Finding(
    "evaluation-cut",
    "The time ran out in an evaluation that gathers its predictions on the GPU.",
    Effect.MAY_BE_LOW,
    "time_limit",
)


def install(recorder: Recorder) -> None:
    # Threads would make the order of allocations vary. The Hub's kernels are compiled code that
    # the mock cannot load, and without them a model needs the same or a little more.
    os.environ.update(HF_DEACTIVATE_ASYNC_LOAD="1", USE_HUB_KERNELS="NO")
    after_import("transformers.generation.utils", _patch_generation)
    after_import("transformers.trainer", lambda module: _Schedule(recorder).patch(module.Trainer))


def _patch_generation(module: Any) -> None:
    def generate(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        text = f"At {source_lines.here()}, generation was taken to run to its greatest length."
        findings.add("generation", text)
        with stand_ins.generating():
            return run(*args, **kwargs)

    def search(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        findings.unknown_size()
        return run(*args, **kwargs)

    wrap(module.GenerationMixin, "generate", generate)
    wrap(module.GenerationMixin, "_beam_search", search)


class _Schedule:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps = 0
        self._is_cut_short = False
        self._by_length: list[int] | None = None

    def patch(self, trainer_class: Any) -> None:
        wrap(trainer_class, "train", self._train)
        wrap(trainer_class, "get_batch_samples", self._batches)
        wrap(trainer_class, "_maybe_log_save_evaluate", self._after_step)

    def _train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._steps = 0
        return train(*args, **kwargs)

    def _batches(self, get: Callable[..., Any], trainer: Any, batches: Any, *rest: Any) -> Any:
        recorder = self._recorder
        recorder.stop_if_due()
        loader = trainer.callback_handler.train_dataloader
        if not self._steps:
            left = trainer.state.max_steps - trainer.state.global_step
            self._is_cut_short = left > recorder.most_steps - recorder.steps
            can_choose = self._is_cut_short and _batch_size(loader)
            self._by_length = _longest_first(loader.dataset) if can_choose else None
        self._steps += 1
        if self._by_length and self._steps in (2, 3):
            batches = self._longest(trainer, loader, batches, self._by_length)
        return get(trainer, batches, *rest)

    def _longest(self, trainer: Any, loader: Any, batches: Any, order: list[int]) -> Iterator[Any]:
        send = sys.modules["accelerate.utils"].send_to_device
        for batch in batches:
            del batch
            rows = _worst_rows(order, _batch_size(loader), is_padded=self._steps == 2)
            yield send(loader.collate_fn([loader.dataset[i] for i in rows]), trainer.args.device)

    def _after_step(self, finish: Callable[..., Any], trainer: Any, *args: Any, **kw: Any) -> Any:
        recorder = self._recorder
        is_due = self._steps == 3 or (self._steps < 3 and recorder.steps >= recorder.most_steps)
        if self._is_cut_short and is_due:
            self._is_cut_short = False
            if self._by_length and self._steps > 1:
                recorder.saw_longest_batch = True
                findings.add("longest-batch", "The Trainer's longest batch was brought forward.")
            if _will_evaluate(trainer.args):
                _evaluate(trainer)
        return finish(trainer, *args, **kw)


def _batch_size(loader: Any) -> int:
    """0 where a sampler of the script's own decides it."""
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or 0


def _worst_rows(order: list[int], count: int, is_padded: bool) -> list[int]:
    """The longest rows have the most tokens. A short one among them makes attention take a mask."""
    rows = (order[:count] * count)[:count]
    return [*rows[:-1], order[-1]] if is_padded and count > 1 else rows


def _will_evaluate(args: Any) -> bool:
    """Either the Trainer does, or the script asks it to afterwards."""
    user, _ = source_lines.current()
    source = "".join(linecache.getlines(user[0])) if user else ""
    return args.do_eval or args.eval_strategy != "no" or ".evaluate(" in source


def _evaluate(trainer: Any) -> None:
    given = trainer.eval_dataset
    for dataset in given.values() if isinstance(given, Mapping) else [given]:
        if dataset is None:
            continue
        gathers = trainer.compute_metrics and not trainer.args.batch_eval_metrics
        order = None if gathers else _longest_first(dataset)
        if order:
            size = trainer.args.eval_batch_size
            rows = [*_worst_rows(order, size, False), *_worst_rows(order, size, True)]
            rows = rows * trainer.args.world_size if len(order) > size else order
            select = getattr(dataset, "select", None)
            dataset = select(rows) if select else torch.utils.data.Subset(dataset, rows)
        findings.found.append(_UNFINISHED)
        trainer.evaluate(dataset)
        findings.found.remove(_UNFINISHED)
        findings.add("evaluation", "One evaluation was brought forward.")


def _longest_first(dataset: Any) -> list[int] | None:
    """The indices of its rows. None for a stream, or for rows that take too long to make."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return None
    lengths = _token_counts(dataset)
    if lengths is None:
        lengths, deadline = [], time.process_time() + _SCAN_SECONDS
        for index in range(len(dataset)):
            if time.process_time() > deadline:
                return None
            lengths.append(_size(dataset[index]))
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def _token_counts(dataset: Any) -> list[int] | None:
    """Read from the columns of a tokenised `datasets.Dataset`, which takes no time."""
    if not hasattr(dataset, "with_format") or dataset.format["type"] == "custom":
        return None
    names = [name for name in dataset.column_names if name.endswith("_ids")]
    if not names:
        return None
    counts = []
    for table in dataset.select_columns(names).with_format("arrow").iter(2**14):
        columns = {name: table[name].combine_chunks().value_lengths().to_numpy() for name in names}
        prompts = columns.pop("prompt_ids", 0)  # A pair of preferences shares its prompt.
        longest = sys.modules["numpy"].max([*columns.values()], axis=0) if columns else 0
        counts += (prompts + longest).tolist()
    return counts


def _size(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return sum(map(_size, value))
    if hasattr(value, "shape"):
        return int(torch.Size(value.shape).numel())
    return len(value) if isinstance(value, str | list | tuple) else 1
