// Whether it fits. Python decides that, and this only looks its verdicts up: see charts/plan.py.

const NOT_PLANNED = { fits: null, text: "This page has no verdict for these values." };

/** Null if there is nothing to fit in. */
function verdictOf(model) {
  if (model.budget === null) return null;
  return model.answer?.verdict ?? verdictByPeak(model, model.fullest.peak) ?? NOT_PLANNED;
}

/** Python says what holds for any peak above a size, and for any within it, if the peak decides. */
function verdictByPeak({ data, binding }, peak) {
  const { room, within, above, may_fall: mayFall, lower_bounds: bounds } = data.by_peak;
  if (room === undefined) return null;
  const spare = BigInt(room) - peak;
  const isOutOfReach = () => bounds.some((sizes) => sumOf(sizes.map(binding.at)) > BigInt(room));
  const verdict = spare >= 0n ? within : (!mayFall || isOutOfReach()) && above;
  if (!verdict) return null;
  return { ...verdict, text: verdict.text.replace("{gap}", formatSize(larger(spare, -spare))) };
}

function fitMark(fits) {
  return markElement(fits, fits === null ? "not settled" : fits ? "fits" : "does not fit");
}
