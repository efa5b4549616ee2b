// Pipeline stages side by side, each at its own peak.

views.stages = (root, model) => {
  const bars = html("div");
  const choose = ({ target }) => model.show(target.value === "" ? null : Number(target.value));
  const options = model.runs.map((_, stage) => html("option", { value: stage }, `stage ${stage}`));
  const select = html(
    "select",
    { onchange: choose },
    html("option", { value: "" }, "the fullest stage"),
    options,
  );
  select.value = model.chosenStage ?? "";
  root.append(
    bars,
    html("div", { class: "toolbar pager" }, html("label", {}, "The views below show", select)),
  );

  const row = (usage, stage) => ({
    name: html(
      "span",
      { class: stage === model.shownStage ? "name own" : "name" },
      `Stage ${stage}`,
      html("small", {}, usage.run.about),
    ),
    parts: usage.partsAt(usage.peakStep),
    peak: usage.peak,
  });
  return () => {
    const rows = model.usages.map(row);
    const isShown = (category) =>
      rows.some(({ parts }) => parts.some((p) => p.category === category));
    const categories = Object.keys(CATEGORIES).filter(isShown);
    const limit = model.budget !== null && limitKey(model.data.budget.text);
    const key = legend(
      categories.map((category) => ({ category })),
      limit,
    );
    fill(bars, barRows(rows, model.budget, model.qualifier), key);
  };
};
