// Serving: a bar for each precision against the device, and the frontier of batch against length.

views.precisions = (root, model) => {
  const { rows, limit } = model.data.precisions;
  const room = BigInt(limit.bytes);
  const row = ({ name, own, fits, stages }) => {
    const { at } = model.binding;
    const { weights, cache, peak } = stages[indexOfLargest(stages.map((stage) => at(stage.peak)))];
    return {
      name: html(
        "span",
        { class: own ? "name own" : "name" },
        name,
        own && html("small", {}, "planned"),
      ),
      parts: [
        { category: "weights", bytes: at(weights) },
        { category: "kv_cache", bytes: at(cache) },
        { category: "activations", bytes: at(peak) - at(weights) - at(cache) },
      ],
      peak: at(peak),
      fits: model.moved ? undefined : fits,
    };
  };
  const categories = ["weights", "kv_cache", "activations"].map((category) => ({ category }));
  return () =>
    fill(root, barRows(rows.map(row), room, ""), legend(categories, limitKey(limit.text)));
};

views.frontier = (root, model) => {
  const { points, lengths, chunk, context, past_context: past } = model.data.frontier;
  const series = [{ label: "whole prompts", column: 1, style: 0 }];
  if (chunk) series.push({ label: `in chunks of ${grouped(chunk)} tokens`, column: 2, style: 2 });
  const label = "The longest sequence that fits at each batch size. The figures follow.";
  const chart = html("div", { class: "chart", role: "img", "aria-label": label });
  const keys = series.map(({ label, style }) =>
    html("li", {}, lineKey(`line line-${style}`), label),
  );
  keys.push(html("li", {}, lineKey("guide"), `the model's context limit of ${grouped(context)}`));
  const columns = ["Batch", ...series.map((s) => s.label)].map((label) => ({
    label,
    number: true,
  }));
  const rows = points.map((point, index) => [
    grouped(point[0]),
    ...lengths[index].slice(0, series.length),
  ]);
  const figures = [
    html("summary", {}, "As figures"),
    plainTable("The frontier", columns, rows),
    lengths.flat().some((length) => length.endsWith("*")) && html("p", {}, past),
  ];
  root.append(
    chart,
    html("ul", { class: "legend" }, keys),
    html("details", { class: "hint" }, figures),
  );
  return () => fill(chart, frontierChart(model, series, chart.clientWidth));
};

/** Both axes are in powers of two. */
function frontierChart(model, series, width) {
  const { frontier, sizes } = model.data;
  const { points, context } = frontier;
  const [batch, seq] = ["batch", "seq"].map((name) => {
    const slider = sizes.sliders.findIndex((found) => found.name === name);
    return Number(model.binding.values[slider] ?? frontier[name]);
  });
  const lengths = [seq, context, ...points.flatMap((point) => point.slice(1)).filter(Boolean)];
  const low = Math.floor(Math.log2(Math.min(...lengths))) - 0.5;
  const high = Math.ceil(Math.log2(Math.max(...lengths))) + 0.5;
  const right = Math.log2(Math.max(batch, points.at(-1)[0], 2));
  const frame = new Frame(width, 300, [-0.3, right + 0.3], [low, high]);
  Object.assign(frame.box, { left: 68, right: width - 14 });
  const x = (value) => frame.x(Math.log2(value));
  const y = (value) => frame.y(value === null ? high : Math.log2(value));

  const lines = series.map(({ column, style }) => {
    const found = points.filter((point) => point[column] !== 0).map((p) => [x(p[0]), y(p[column])]);
    if (!found.length) return null;
    const floor = [found.at(-1), found[0]].map(([across]) => [across, frame.box.bottom]);
    return [
      svg("polygon", { class: "fitting", points: [...found, ...floor].join(" ") }),
      svg("polyline", { class: `line line-${style}`, points: found.join(" ") }),
      found.map(([cx, cy]) => svg("circle", { class: "dot", cx, cy, r: 3 })),
    ];
  });
  const isLeft = x(batch) < width / 2;
  const place = {
    x: x(batch) + (isLeft ? 11 : -11),
    y: y(seq) - 9,
    "text-anchor": isLeft ? "start" : "end",
  };
  const here = [
    svg("circle", { class: "ring", cx: x(batch), cy: y(seq), r: 6 }),
    svg(
      "text",
      { class: "strong haloed", ...place },
      `batch ${grouped(batch)}, seq ${grouped(seq)}`,
    ),
  ];
  const limit = frame.across(y(context), "guide");
  return frame.draw(powerAxes(frame), lines, limit, here);
}

function powerAxes(frame) {
  const { box } = frame;
  const powers = (low, high, room) =>
    multiplesWithin(Math.max(low, 0), high, Math.ceil((high - low) / room));
  const named = (power) => (power < 24 ? grouped(2 ** power) : `2^${power}`);
  const rows = powers(frame.low, frame.high, 7).map((power) => [
    frame.across(frame.y(power), "grid"),
    svg("text", { x: box.left - 8, y: frame.y(power) + 4, "text-anchor": "end" }, named(power)),
  ]);
  const columns = powers(frame.left, frame.right, frame.innerWidth / 56).map((power) => {
    const place = { x: frame.x(power), y: frame.height - 6, "text-anchor": "middle" };
    return svg("text", place, `${power ? "" : "batch "}${named(power)}`);
  });
  const title = svg("text", { x: box.left - 8, y: 14, "text-anchor": "end" }, "seq");
  return [rows, columns, title, frame.across(box.bottom, "axis")];
}
