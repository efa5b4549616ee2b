// Whether it fits. Python decides that, and this only looks its verdicts up: see charts/plan.py.

const NOT_PLANNED = { fits: null, text: "This page has no verdict for these values." };

/** Null if there is nothing to fit in. */
function verdictOf(model) {
  if (model.budget === null) return null;
  return model.answer?.verdict ?? verdictByPeak(model, model.fullest.peak) ?? NOT_PLANNED;
}

/** Python says what holds for any peak above a size, and for any within it, if the peak decides. */
function verdictByPeak({ data, binding }, peak) {
  const { room, within, above, unsure, lower_bounds: bounds } = data.by_peak;
  if (room === undefined) return null;
  const spare = BigInt(room) - peak;
  // Another order or recomputation may lower the peak, but never below these bounds.
  const isOutOfReach = () => bounds.some((sizes) => sumOf(sizes.map(binding.at)) > BigInt(room));
  const verdict = spare >= 0n ? within : unsure && !isOutOfReach() ? unsure : above;
  if (!verdict) return null;
  return { ...verdict, text: verdict.text.replace("{gap}", formatSize(larger(spare, -spare))) };
}

function fitMark(fits) {
  return markElement(fits, fits === null ? "not settled" : fits ? "fits" : "does not fit");
}
