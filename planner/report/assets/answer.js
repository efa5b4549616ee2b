// The top of the page: the peak, the verdict, and the steps from live tensors to required memory.
// parts.html has the same markup, for results without sliders.

const NEEDS_PLANNING = "not planned at these values";

views.answer = (root, model) => {
  const redraw = () => {
    fill(root, model.violation ? refusal(model) : answer(model));
    const note = (text) => [html("dt", {}, "Note"), html("dd", {}, prose(text))];
    const notes = html("dl", { class: "assumptions" }, model.answer?.notes.map(note));
    fill(document.getElementById("notes"), notes);
  };
  return Object.assign(redraw, { evenIfForbidden: true });
};

function refusal(model) {
  const { reason, needs_planning: isOpen } = model.violation;
  const text = `${isOpen ? "Plan at" : "The model does not allow"} these values: ${reason}.`;
  const peak = headline("headline", "Peak", "–", "peak_bytes");
  return [leadRow(peak, markElement(isOpen ? null : false, text, "p")), isOpen && toPlan(model)];
}

function headline(kind, label, value, key) {
  const figure = html("strong", { "data-figure": key }, value);
  return html("p", { class: kind }, html("span", { class: "label" }, label), figure);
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
  const { qualifier, required } = model;
  const verdict = verdictOf(model);
  const figures = (model.answer ?? model.startAnswer).figures;
  // The verdict is about the device alone, so the host's memory stands as large as the peak.
  const host = figures.find(({ key }) => key === "host_bytes");
  const headlines = [
    headline("headline", peakLabel(model), sizeElement(model.peak, qualifier), "peak_bytes"),
    required && headline("required", required.label, sizeElement(required.bytes, qualifier)),
    host && headline("host", "On the host, for each device", figureValue(host, model), host.key),
  ];
  const others = figures.filter((figure) => figure !== host);
  return [
    leadRow(headlines, verdict && markElement(verdict.fits, prose(verdict.text), "p")),
    model.answer?.remark && html("p", { class: "remark" }, prose(model.answer.remark)),
    !model.answer && toPlan(model),
    sizeBars(model),
    html(
      "dl",
      { class: "figures" },
      others.map((figure) => figureElement(figure, model)),
    ),
  ];
}

function toPlan({ data, binding }) {
  if (!data.command) return null;
  const flags = data.sizes.sliders.map(({ flag }, index) => `${flag}${binding.values[index]}`);
  const lead = "For all the figures and notes at these values, run:";
  return [html("p", { class: "remark" }, lead), commandElement([data.command, ...flags].join(" "))];
}

function peakLabel(model) {
  const { runs, fullest, fullestStage, data, binding } = model;
  const { sliders, chosen, planned } = data.sizes;
  const values = sliders.map(({ name }, index) => `${name}=${binding.values[index]}`).join(", ");
  const isEvaluating = Boolean(model.answer?.evaluation_peak);
  const phase = data.phases?.[isEvaluating ? "evaluation" : fullest.run.phaseAt(fullest.peakStep)];
  const parts = [
    data.evaluates && !model.answer && "without the evaluation",
    data.orders && `in the ${model.bestOrder.name} order`,
    phase && `in ${phase}`,
    runs.length > 1 && `on stage ${fullestStage}, the fullest`,
    (values || planned) && `at ${values || planned}`,
  ];
  const isOurs = chosen && (values || planned) === planned;
  return `Peak ${parts.filter(Boolean).join(", ")}${isOurs ? " (this page's choice)" : ""}`.trim();
}

function sizeBars(model) {
  const { fullest, budget, data, qualifier } = model;
  const parts = fullest.partsAt(fullest.peakStep);
  const sizes = (model.answer?.bars ?? []).map(({ bytes }) => BigInt(bytes));
  const whole = sizes.reduce(larger, larger(fullest.peak, budget ?? 0n));
  const peak = sizeBar(
    { label: data.evaluates ? "Training step" : "Peak", kind: "meter" },
    stackedBar(parts, whole, budget),
    sizeElement(fullest.peak, qualifier),
    legend(parts, budget !== null && limitKey(data.budget.text)),
  );
  // Rows keep their places without figures, so that the page does not jump under a slider.
  const above = (model.answer ?? model.startAnswer).bars.map((row, index) => {
    const bar = plainBar(sizes[index] ?? 0n, whole, budget);
    if (!model.answer) return sizeBar({ ...row, kind: "stale" }, bar, "–", NEEDS_PLANNING);
    return sizeBar(row, bar, sizeElement(sizes[index], qualifier), row.note);
  });
  return html("dl", { class: "size-bars" }, peak, above);
}

function sizeBar({ label, key, kind = "" }, bar, size, note) {
  return html(
    "div",
    { class: `size-bar ${kind}` },
    html("dt", {}, label),
    html("dd", { class: "size", "data-figure": key }, size),
    html("dd", { class: "scale" }, bar),
    html("dd", { class: "note" }, note),
  );
}

function figureElement(figure, model) {
  const value = figureValue(figure, model);
  const isStale = value === "–";
  return html(
    "div",
    { class: isStale ? "stale" : null },
    html("dt", {}, figure.label),
    html("dd", { "data-figure": figure.key }, value),
    html("dd", { class: "note" }, isStale ? NEEDS_PLANNING : model.answer && figure.note),
  );
}

/** As it was planned, or else from its formula if it has one. */
function figureValue({ key, bytes, text }, model) {
  const { fullest, qualifier } = model;
  if (model.answer && (text ?? bytes)) return text ?? sizeElement(BigInt(bytes), qualifier);
  const formula = model.runs[model.fullestStage].formulas[key];
  if (!formula) return "–";
  if (formula.saved) return sizeElement(fullest.saved.bytes, qualifier);
  const size = formula.highest_of && fullest.timeline(formula.highest_of).reduce(larger);
  return sizeElement(size ?? model.binding.at(formula.size), qualifier);
}
