// Orders laid over each other, with a row of figures for each.

const LINE_STYLES = 6;

views.orders = (root, model) => {
  const { rows, baseline, bound } = model.data.orders;
  const [run] = model.runs;
  const hasRequired = rows.some((row) => row.required);
  // The best order gets the boldest line and the baseline the next. Orders that coincide share one.
  const ranked = [...new Set([rows.at(-1), rows[baseline], ...rows].map((row) => row.order))];
  const styleOf = (order) => Math.min(ranked.indexOf(order), LINE_STYLES - 1);
  const chart = html("div", {
    class: "chart",
    role: "img",
    "aria-label": "Memory over the steps in each order",
  });
  const table = html("div");
  const boxes = rows.map(() =>
    html("input", { type: "checkbox", checked: "", onchange: drawChart }),
  );
  const hint =
    "A dot marks each order's peak. Weights are included, and the axis need not start at zero. " +
    "Orders that are the same share a line. Untick an order to hide it. " +
    "A saving's share is of what the order can change, which leaves out the weights.";
  root.append(chart, table, html("p", { class: "hint" }, hint));
  let timelines;

  function drawChart() {
    const shown = ranked.filter((order) =>
      rows.some((row, i) => row.order === order && boxes[i].checked),
    );
    const scaled = (shown.length ? shown : ranked).map((order) => timelines[order]);
    const peak = scaled.map((timeline) => timeline.reduce(larger)).reduce(larger);
    const lowest = scaled.map((timeline) => timeline.reduce(smaller)).reduce(smaller);
    const low = floorUnder(lowest, peak);
    const range = [Number(low), ceilingFor(low, peak, model.budget)];
    const frame = new Frame(chart.clientWidth, 300, [0, run.stepCount], range);
    const lines = shown.toReversed().map((order) => {
      const columns = frame.columns(timelines[order], 4);
      const middle = ({ step }) => `${frame.x(step + 0.5)},${frame.y(timelines[order][step])}`;
      const heights = columns.map(({ step }) => timelines[order][step]);
      const points = columns.length < 60 ? frame.stairs(columns, heights) : columns.map(middle);
      const style = `line-${styleOf(order)}`;
      const isMinor = styleOf(order) > 1 && shown.length > 3;
      const step = indexOfLargest(timelines[order]);
      const top = { cx: frame.x(step + 0.5), cy: frame.y(timelines[order][step]), r: 3.5 };
      return [
        svg("polyline", {
          class: `line ${style}${isMinor ? " minor" : ""}`,
          points: points.join(" "),
        }),
        svg("circle", { class: "dot", ...top }),
      ];
    });
    const levels = [
      bound !== null && !model.moved && frame.level(BigInt(bound), "lower bound", "guide", "end"),
      model.budget !== null && frame.level(model.budget, model.data.budget.text),
    ];
    fill(chart, frame.draw(frame.yAxis(), frame.stepAxis(0.5), lines, levels));
  }

  function cells({ name, order, required, fits }, index) {
    const step = indexOfLargest(timelines[order]);
    const peak = timelines[order][step];
    const before = model.orderUsages[rows[baseline].order].peak;
    const resident = sumOf([...run.resident].map((buffer) => model.shown.bytesOf(buffer)));
    const share = shareText(before - peak, before - resident);
    const saving = before === peak ? "none" : [sizeElement(before - peak), share && `, ${share}`];
    const node = run.node(model.orders[order].positions[step]);
    return [
      html("label", {}, boxes[index], lineKey(`line line-${styleOf(order)}`), name),
      sizeElement(peak, model.qualifier),
      index === baseline ? "baseline" : saving,
      ...(hasRequired ? [model.answer ? sizeElement(BigInt(required), model.qualifier) : "–"] : []),
      nameElement(`${node.op} ${node.name}`),
      model.budget !== null &&
        fitMark(model.answer ? fits : (verdictByPeak(model, peak)?.fits ?? null)),
    ];
  }

  const columns = [
    { label: "Order" },
    { label: "Peak", number: true },
    { label: "Saving", number: true },
    ...(hasRequired ? [{ label: "Required", number: true }] : []),
    { label: "Peak at" },
    { label: "" },
  ];
  return () => {
    timelines = model.orderUsages.map((usage) => usage.total);
    fill(table, plainTable("The orders", columns, rows.map(cells)));
    drawChart();
  };
};
