// Axes, bars and legends. Geometry is in floating point; every figure that is printed is exact.

const LABEL_HEIGHT = 15;
const patternOf = (category) => `url(#${CATEGORIES[category].fill}-fill)`;

function swatch(category) {
  const square = svg("rect", { width: 14, height: 14, fill: patternOf(category) });
  return svg("svg", { class: "swatch", "aria-hidden": true }, square);
}

/** Each part is a category, with its bytes if they are to be shown. */
function legend(parts, ...more) {
  const item = ({ category, bytes, label = CATEGORIES[category].label }) => {
    const size = bytes !== undefined && sizeElement(bytes);
    return html("li", { "data-category": category }, swatch(category), label, size);
  };
  return html("ul", { class: "legend" }, parts.map(item), more);
}

function lineKey(kind) {
  const line = svg("line", { class: kind, x1: 0, x2: 34, y1: 6, y2: 6 });
  return svg("svg", { class: "line-key", "aria-hidden": true }, line);
}

function limitKey(text) {
  return html("li", { class: "limit-key" }, text);
}

const percentOf = (bytes, whole) => `${(100 * Number(bytes)) / (Number(whole) || 1)}%`;

/** Pieces on a scale of `whole` bytes, with a line at the limit if there is one. */
function barOf(pieces, whole, limit) {
  if (limit === null) return svg("svg", { class: "bar", "aria-hidden": true }, pieces);
  const at = percentOf(limit, whole);
  const track = svg("rect", { class: "track", width: at, height: "100%" });
  const line = svg("line", { class: "limit", x1: at, x2: at, y1: "-18%", y2: "118%" });
  return svg("svg", { class: "bar", "aria-hidden": true }, track, pieces, line);
}

function plainBar(bytes, whole, limit) {
  const box = { width: percentOf(bytes, whole), height: "100%" };
  return barOf(svg("rect", { class: "solid", ...box }), whole, limit);
}

function stackedBar(parts, whole, limit) {
  let before = 0n;
  const pieces = parts.map(({ category, bytes }) => {
    const box = { x: percentOf(before, whole), width: percentOf(bytes, whole), height: "100%" };
    before += bytes;
    const title = svg("title", {}, `${CATEGORIES[category].label}: ${formatSize(bytes)}`);
    return svg("rect", { class: "piece", fill: patternOf(category), ...box }, title);
  });
  return barOf(pieces, whole, limit);
}

/** Each row has a `name` element, `parts`, a `peak` and `fits`, which may be left out. */
function barRows(rows, limit, qualifier) {
  const whole = rows.map((row) => row.peak).reduce(larger, limit ?? 0n);
  const row = ({ name, parts, peak, fits }) => [
    name,
    stackedBar(parts, whole, limit),
    sizeElement(peak, qualifier),
    fits === undefined ? html("span") : fitMark(fits),
  ];
  const line = (found) => html("div", { class: "bar-row", role: "listitem" }, row(found));
  return html("div", { class: "bar-rows", role: "list" }, rows.map(line));
}

function multiplesWithin(low, high, step) {
  const first = Math.ceil(low / step);
  return indices(Math.max(Math.floor(high / step) - first + 1, 0)).map((n) => (first + n) * step);
}

/** The least of 1, 2 and 5 times a power of ten that is not below `least`. */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}

function byteTicks(low, high, count) {
  const power = clamp(Math.floor(Math.log2(Math.max(high, 1)) / 10), 0, UNITS.length - 1);
  const unit = 1024 ** power;
  const step = roundStep(Math.max((high - low) / count, 1) / unit);
  const digits = clamp(-Math.floor(Math.log10(step)), 0, 12);
  const label = (value) =>
    value < 1e6 ? value.toFixed(digits) : value.toExponential(1).replace("+", "");
  return multiplesWithin(low / unit, high / unit, step).map((value) => ({
    value: value * unit,
    label: value ? `${label(value)} ${UNITS[power]}` : "0",
  }));
}

/** A box with axes, in which x runs over `[left, right]` and y over `[low, high]`. */
class Frame {
  constructor(width, height, [left, right], [low, high], top = 26) {
    Object.assign(this, { width, height, left, right, low, high: Math.max(high, low + 1) });
    this.labelled = [];
    this.ticks = byteTicks(this.low, this.high, height / 45);
    const longest = Math.max(6, ...this.ticks.map((tick) => tick.label.length));
    this.box = { left: 10 + 7 * longest, right: width - 6, top, bottom: height - 24 };
  }

  get innerWidth() {
    return Math.max(this.box.right - this.box.left, 1);
  }

  x(value) {
    return this.box.left + (this.innerWidth * (value - this.left)) / (this.right - this.left);
  }

  y(value) {
    const share = (Number(value) - this.low) / (this.high - this.low);
    return this.box.bottom - (this.box.bottom - this.box.top) * share;
  }

  /** The x and y of a pointer event over the chart's element. */
  valuesAt({ clientX, clientY }, element) {
    const { left, top } = element.getBoundingClientRect();
    const across = (clientX - left - this.box.left) / this.innerWidth;
    const up = (this.box.bottom - (clientY - top)) / (this.box.bottom - this.box.top);
    return [this.left + across * (this.right - this.left), this.low + up * (this.high - this.low)];
  }

  across(y, kind) {
    return svg("line", { class: kind, x1: this.box.left, x2: this.box.right, y1: y, y2: y });
  }

  upright(x, kind) {
    return svg("line", { class: kind, x1: x, x2: x, y1: this.box.top, y2: this.box.bottom });
  }

  yAxis(withGrid = true) {
    return this.ticks.map(({ value, label }) => [
      withGrid && this.across(this.y(value), "grid"),
      svg("text", { x: this.box.left - 8, y: this.y(value) + 4, "text-anchor": "end" }, label),
    ]);
  }

  /** `offset` moves a label from where its step starts, such as to the middle of it. */
  stepAxis(offset = 0) {
    const step = roundStep(Math.max(((this.right - this.left) * 90) / this.innerWidth, 1));
    const label = (value, index) => {
      const x = this.x(value + offset);
      const anchor = x > this.width - 30 ? "end" : "middle";
      const text = `${index ? "" : "step "}${grouped(value)}`;
      return svg("text", { x, y: this.height - 6, "text-anchor": anchor }, text);
    };
    const values = multiplesWithin(Math.max(this.left - offset, 0), this.right - offset, step);
    return [this.across(this.box.bottom, "axis"), values.map(label)];
  }

  /** Where the label of a level goes: above it, or below if a label just above it has the room. */
  labelAt(y) {
    const isFree = (at) => this.labelled.every((taken) => Math.abs(taken - at) >= LABEL_HEIGHT);
    const at = [y - 6, y + 14, y + 28, y - 20].find(isFree) ?? y - 6;
    this.labelled.push(at);
    return at;
  }

  /** A labelled level, such as a budget. Above the chart it is only named. */
  level(bytes, text, kind = "limit", anchor = "start") {
    const x = anchor === "start" ? this.box.left + 4 : this.box.right - 4;
    const label = (y, words) =>
      svg("text", { class: `${kind} haloed`, x, y, "text-anchor": anchor }, words);
    if (Number(bytes) > this.high) return label(11, `↑ ${text}`);
    if (Number(bytes) < this.low) return label(this.box.bottom - 5, `↓ ${text}`);
    const y = this.y(bytes);
    return [
      kind === "limit" && this.across(y, "underlay"),
      this.across(y, kind),
      label(this.labelAt(y), text),
    ];
  }

  /** For each column of pixels, its highest step, so that no peak is lost. */
  columns(timeline, pixels = 1) {
    const steps = this.right - this.left;
    const count = Math.min(steps, Math.ceil(this.innerWidth / pixels));
    const edge = (column) => this.left + Math.floor((column * steps) / count);
    return indices(count).map((column) => {
      const [from, to] = [edge(column), edge(column + 1)];
      return { from, to, step: from + indexOfLargest(timeline.slice(from, to)) };
    });
  }

  /** The points of a staircase through one height for each column. */
  stairs(columns, heights) {
    return columns.flatMap(({ from, to }, index) => {
      const y = Math.min(this.y(heights[index]), this.box.bottom).toFixed(1);
      return [`${this.x(from).toFixed(1)},${y}`, `${this.x(to).toFixed(1)},${y}`];
    });
  }

  draw(...children) {
    const size = { width: this.width, height: this.height };
    return svg("svg", { ...size, "aria-hidden": true }, children.flat(4));
  }
}

/** The bottom of an axis that shows what changes, with a little of what does not. */
function floorUnder(lowest, peak) {
  return lowest === peak ? 0n : larger(lowest - (peak - lowest) / 5n - 1n, 0n);
}

/** The top of an axis: the budget is drawn only if the chart stays readable with it. */
function ceilingFor(low, peak, budget) {
  const isNear = budget !== null && budget > peak && budget - low <= ((peak - low) * 17n) / 10n;
  return Number(isNear ? budget : peak) + Number(peak - low) * 0.1;
}

/** Runs the action of a pressed key, and keeps the key from scrolling the page. */
function onKeys(actions) {
  return (event) => {
    const action = actions[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action(event);
  };
}

function zoomButtons(zoom, showAll) {
  return html(
    "div",
    { class: "joined end", role: "group", "aria-label": "Zoom" },
    button("+", () => zoom(1 / 2), { "aria-label": "Zoom in" }),
    button("−", () => zoom(2), { "aria-label": "Zoom out" }),
    button("All", showAll),
  );
}
