// Whether it fits. At the planned values Python has said so. At others the page says only what
// planning there would say too, and otherwise that it is not settled: `fits` is then null.

function sentence(template, words) {
  return template.replace(/\{(\w+)\}/g, (_, name) => words[name]);
}

/** For tensors with this peak. The page cannot replay an allocator, and a lower bound is no proof. */
function tensorsFit({ data }, peak, room = BigInt(data.judging.room)) {
  if (peak > room) return false;
  const { replayed, vouches, may_rise: mayRise } = data.judging;
  return replayed || mayRise || !vouches || data.accuracy === "lower_bound" ? null : true;
}

/** The same, where making the plan's choices again could lower the peak. */
function planFits(model, peak) {
  const { may_fall: mayFall, floors, room } = model.data.judging;
  const isOutOfReach = floors.some((sizes) => sumOf(sizes.map(model.binding.at)) > BigInt(room));
  const fits = tensorsFit(model, peak);
  return fits === false && mayFall && !isOutOfReach ? null : fits;
}

/** With the words for it. Null if there is nothing to fit in. */
function verdictOf(model) {
  if (model.budget === null) return null;
  if (model.isPlanned) return model.data.verdict;
  return model.data.pool ? poolVerdict(model) : resizedVerdict(model);
}

function resizedVerdict(model) {
  const { accuracy, budget, judging } = model.data;
  const fits = planFits(model, model.fullest.peak);
  const spare = BigInt(judging.room) - model.fullest.peak;
  let kind = fits ? "fits" : fits === null ? "revisable" : "over";
  if (spare < 0n && accuracy === "upper_bound") kind = "worst_case";
  if (spare >= 0n && fits === null) {
    kind = !judging.vouches ? "for_cpu" : accuracy === "lower_bound" ? "no_peak" : "unplanned";
  }
  const isLeast = kind !== "worst_case" && (judging.replayed || accuracy === "lower_bound");
  const over = `${isLeast ? "at least " : ""}${formatSize(-spare)}`;
  const words = { where: budget.text, spare: formatSize(spare), over };
  if (kind === "over" && judging.may_fall) kind = "beyond";
  return { fits, text: sentence(judging.words[kind], words) };
}

function poolVerdict({ data, binding, fullestStage }) {
  const stages = data.pool.stages.map((sizes) => sizes.map(binding.at));
  const fits = stages.every(([needed, pool]) => larger(needed, 1n) <= pool);
  const words = { pool: data.pool.text, size: formatSize(stages[fullestStage][0]) };
  return { fits, text: sentence(data.judging.words[fits ? "pool_fits" : "pool_over"], words) };
}

/** Whether these values are past what fits, without summing any timeline. */
function isPastBudget({ data }, binding) {
  if (data.pool)
    return data.pool.stages.some(([need, pool]) => binding.at(need) > binding.at(pool));
  return data.judging.peaks.some((peak) => binding.at(peak) > BigInt(data.judging.room));
}

function fitMark(fits) {
  return markElement(fits, fits === null ? "not settled" : fits ? "fits" : "does not fit");
}
