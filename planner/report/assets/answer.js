// The top of the page: the peak, the verdict, and what the peak is made of.

views.answer = (root, model) => {
  const redraw = () => {
    // A refusal is shorter than an answer, and the sliders under it must not jump.
    root.style.minHeight = model.violation ? `${root.offsetHeight}px` : "";
    fill(root, model.violation ? refusal(model) : answer(model));
  };
  return Object.assign(redraw, { evenIfForbidden: true });
};

function refusal(model) {
  const text = `The model does not allow these values: ${model.violation.reason}.`;
  return leadRow("Peak", "–", markElement(false, text, "p"));
}

function leadRow(label, value, verdict) {
  const figure = html("strong", { "data-figure": "peak_bytes" }, value);
  const headline = html(
    "p",
    { class: "headline" },
    html("span", { class: "label" }, label),
    figure,
  );
  const verdicts = html("div", { class: "verdicts" }, verdict);
  return html("div", { class: "lead-row" }, headline, verdicts);
}

function answer(model) {
  const { fullest, verdict, budget, data } = model;
  const parts = fullest.partsAt(fullest.peakStep);
  const meter = stackedBar(parts, larger(fullest.peak, budget ?? 0n), budget);
  const peak = sizeElement(fullest.peak, model.qualifier);
  const figures = fullest.run.figures.map((figure) => figureElement(figure, model));
  const planned = model.moved ? `At ${data.sizes.planned}: ` : "";
  return [
    leadRow(peakLabel(model), peak, verdict && markElement(verdict.fits, verdict.text, "p")),
    html(
      "div",
      { class: "meter" },
      meter,
      legend(parts, budget !== null && limitKey(data.budget.text)),
    ),
    data.remark && html("p", { class: "remark" }, planned, data.remark),
    html("dl", { class: "figures" }, figures),
  ];
}

function peakLabel({ runs, fullestStage, data, binding }) {
  const { sliders, chosen, planned } = data.sizes;
  const values = sliders.map(({ name }, index) => `${name}=${binding.values[index]}`).join(", ");
  const where = runs.length > 1 ? ` on stage ${fullestStage}, the fullest` : "";
  const order = data.orders ? ` in ${runs[0].about}` : "";
  const at = values || planned ? `${where && ","} at ${values || planned}` : "";
  const isOurs = chosen && (values || planned) === planned;
  return `Peak${order}${where}${at}${isOurs ? " (this page's choice)" : ""}`;
}

function figureElement(figure, model) {
  const isStale = model.moved && ("bytes" in figure || "text" in figure);
  const value = figure.text ?? sizeElement(figureBytes(figure, model.fullest), model.qualifier);
  const note = isStale ? "does not follow the sliders: plan again at these values" : figure.note;
  return html(
    "div",
    { class: isStale ? "stale" : null },
    html("dt", {}, figure.label),
    html("dd", { "data-figure": figure.key }, isStale ? "–" : value),
    html("dd", { class: "note" }, note),
  );
}

function figureBytes(figure, usage) {
  if (figure.highest_of) return usage.timeline(figure.highest_of).reduce(larger);
  if (figure.saved) return usage.saved.bytes;
  return "size" in figure ? usage.binding.at(figure.size) : BigInt(figure.bytes);
}
