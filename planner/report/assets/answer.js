// The top of the page: the peak, the verdict, and the steps from live tensors to required memory.

const NEEDS_PLANNING = "does not follow the sliders: plan again at these values";

views.answer = (root, model) => {
  const redraw = () => fill(root, model.violation ? refusal(model) : answer(model));
  return Object.assign(redraw, { evenIfForbidden: true });
};

function refusal(model) {
  const { reason, needs_planning: isOpen } = model.violation;
  const text = `${isOpen ? "Plan at" : "The model does not allow"} these values: ${reason}.`;
  return leadRow(peakHeadline("Peak", "–"), markElement(isOpen ? null : false, text, "p"));
}

function peakHeadline(label, value) {
  const figure = html("strong", { "data-figure": "peak_bytes" }, value);
  return html("p", { class: "headline" }, html("span", { class: "label" }, label), figure);
}

/** The figure to buy hardware on stands as large as the peak. */
function requiredHeadline(model) {
  const required = model.data.ladder.at(-1);
  if (!required || model.moved) return null;
  const label = html("span", { class: "label" }, "Memory to ask for");
  const size = sizeElement(BigInt(required.size), model.qualifier);
  return html("p", { class: "required" }, label, html("strong", {}, size));
}

/** So does the host's, since the verdict is about the device alone. */
function hostHeadline({ hostBytes, qualifier }) {
  if (!hostBytes) return null;
  const label = html("span", { class: "label" }, "On the host, for each device");
  const size = html("strong", { "data-figure": "host_bytes" }, sizeElement(hostBytes, qualifier));
  return html("p", { class: "host" }, label, size);
}

function leadRow(headlines, verdict) {
  return html(
    "div",
    { class: "lead-row" },
    html("div", { class: "headlines" }, headlines),
    html("div", { class: "verdicts" }, verdict),
  );
}

function answer(model) {
  const { fullest, data } = model;
  const verdict = verdictOf(model);
  const peak = peakHeadline(peakLabel(model), sizeElement(fullest.peak, model.qualifier));
  const figures = model.runs[model.fullestStage].figures;
  const planned = model.moved ? `At ${data.sizes.planned}: ` : "";
  return [
    leadRow(
      [peak, requiredHeadline(model), hostHeadline(model)],
      verdict && markElement(verdict.fits, verdict.text, "p"),
    ),
    data.remark && html("p", { class: "remark" }, planned, data.remark),
    ladder(model),
    html(
      "dl",
      { class: "figures" },
      figures.map((figure) => figureElement(figure, model)),
    ),
  ];
}

function peakLabel(model) {
  const { runs, fullest, fullestStage, data, binding } = model;
  const { sliders, chosen, planned } = data.sizes;
  const values = sliders.map(({ name }, index) => `${name}=${binding.values[index]}`).join(", ");
  const phase = data.phases && data.phases[fullest.run.phaseAt(fullest.peakStep)];
  const parts = [
    data.orders && `in the ${model.bestOrder.name} order`,
    phase && `in ${phase}`,
    runs.length > 1 && `on stage ${fullestStage}, the fullest`,
    (values || planned) && `at ${values || planned}`,
  ];
  const isOurs = chosen && (values || planned) === planned;
  return `Peak ${parts.filter(Boolean).join(", ")}${isOurs ? " (this page's choice)" : ""}`.trim();
}

/** parts.html has the same markup, for pages without scripts. */
function ladder(model) {
  const { fullest, budget, data, moved, qualifier } = model;
  const parts = fullest.partsAt(fullest.peakStep);
  const sizes = moved ? [] : data.ladder.map((rung) => BigInt(rung.size));
  const whole = sizes.reduce(larger, larger(fullest.peak, budget ?? 0n));
  const tensors = rungElement(
    { label: "Live tensors", kind: "meter" },
    stackedBar(parts, whole, budget),
    sizeElement(fullest.peak, qualifier),
    legend(parts, budget !== null && limitKey(data.budget.text)),
  );
  const above = data.ladder.map((rung, index) => {
    const bar = plainBar(sizes[index] ?? 0n, whole, budget);
    if (moved) return rungElement({ ...rung, kind: "stale" }, bar, "–", NEEDS_PLANNING);
    return rungElement(rung, bar, sizeElement(sizes[index], qualifier), rung.adds);
  });
  return html("dl", { class: "ladder" }, tensors, above);
}

function rungElement({ label, key, kind = "" }, bar, size, note) {
  return html(
    "div",
    { class: `rung ${kind}` },
    html("dt", {}, label),
    html("dd", { class: "size", "data-figure": key }, size),
    html("dd", { class: "scale" }, bar),
    html("dd", { class: "note" }, note),
  );
}

function figureElement(figure, model) {
  const isStale = model.moved && ("bytes" in figure || "text" in figure);
  const value = figure.text ?? sizeElement(figureBytes(figure, model.fullest), model.qualifier);
  const note = figure.gradient_notes ? gradientNote(figure, model.fullest) : figure.note;
  return html(
    "div",
    { class: isStale ? "stale" : null },
    html("dt", {}, figure.label),
    html("dd", { "data-figure": figure.key }, isStale ? "–" : value),
    html("dd", { class: "note" }, isStale ? NEEDS_PLANNING : note),
  );
}

function gradientNote(figure, usage) {
  const [atPeak, inAll] = [
    usage.timeline(["gradients"])[usage.peakStep],
    figureBytes(figure, usage),
  ];
  if (!inAll) return figure.gradient_notes.none;
  const more = usage.run.phaseAt(usage.peakStep) === "optimizer" ? "widened" : "more";
  return figure.gradient_notes[atPeak > inAll ? more : atPeak < inAll ? "fewer" : "same"];
}

function figureBytes(figure, usage) {
  if (figure.highest_of) return usage.timeline(figure.highest_of).reduce(larger);
  if (figure.saved) return usage.saved.bytes;
  return "size" in figure ? usage.binding.at(figure.size) : BigInt(figure.bytes);
}
