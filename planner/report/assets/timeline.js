// Memory over the steps, stacked by category, and what is alive at the step pointed at.

const ALIVE_ROWS = 6;
const FEWEST_STEPS = 8;
const PHASE_LABELS = { waiting: "other micro-batches" };

views.timeline = (root, model) => {
  const timeline = new Timeline(root, model);
  return () => timeline.draw();
};

class Timeline {
  constructor(root, model) {
    this.model = model;
    this.pinned = null; // The step that was chosen. Until one is, it is the peak's.
    this.pointed = null;
    this.fromZero = null; // Until it is chosen, whichever reads better.
    this.chart = html("div", {
      class: "chart",
      tabindex: 0,
      role: "slider",
      "aria-label": "Step",
      "aria-valuemin": 0,
      onpointermove: (event) => this.point(this.stepAt(event)),
      onpointerleave: () => this.point(null),
      onclick: (event) => this.pin(this.stepAt(event)),
      onkeydown: onKeys(this.keys()),
    });
    this.zeroBox = html("input", { type: "checkbox", onchange: () => this.chooseAxis() });
    this.alive = html("div", { class: "alive" });
    this.axisNote = html("span", { class: "note" });
    const toolbar = [
      html("label", {}, this.zeroBox, "Axis from zero"),
      this.axisNote,
      button("Go to the peak", () => this.pin(null)),
      zoomButtons(
        (factor) => this.zoom(factor),
        () => this.zoom(Infinity),
      ),
    ];
    const hint =
      "Point at a step, or click or tap to keep it. " +
      "With the chart in focus: ← and → move, P goes to the peak, + and − zoom.";
    const below = [this.alive, html("p", { class: "hint" }, hint)];
    root.append(html("div", { class: "toolbar" }, toolbar), this.chart, ...below);
  }

  keys() {
    const by = (steps) => this.pin(this.step + steps);
    const page = () => Math.ceil((this.window[1] - this.window[0]) / 20);
    return {
      ArrowLeft: () => by(-1),
      ArrowDown: () => by(-1),
      ArrowRight: () => by(1),
      ArrowUp: () => by(1),
      PageDown: () => by(-page()),
      PageUp: () => by(page()),
      Home: () => by(-Infinity),
      End: () => by(Infinity),
      p: () => this.pin(null),
      P: () => this.pin(null),
      "+": () => this.zoom(1 / 2),
      "=": () => this.zoom(1 / 2),
      "-": () => this.zoom(2),
    };
  }

  get step() {
    return this.pointed ?? this.pinned ?? this.usage.peakStep;
  }

  /** Where a column holds many steps, it stands for the one that is drawn. */
  stepAt(event) {
    const [x] = this.frame.valuesAt(event, this.chart);
    return (this.columns.find((column) => x < column.to) ?? this.columns.at(-1)).step;
  }

  point(step) {
    if (step === this.pointed) return;
    this.pointed = step;
    this.drawStep();
  }

  pin(step) {
    this.pointed = null;
    this.pinned = step === null ? null : clamp(step, 0, this.usage.run.stepCount - 1);
    const [from, to] = this.window;
    if (this.step < from || this.step >= to) this.zoom(1);
    else this.drawStep();
  }

  zoom(factor) {
    const count = this.usage.run.stepCount;
    const wanted = Math.round((this.window[1] - this.window[0]) * factor);
    const width = Math.min(Math.max(wanted, FEWEST_STEPS), count);
    const from = clamp(this.step - (width >> 1), 0, count - width);
    this.window = [from, from + width];
    this.draw();
  }

  chooseAxis() {
    this.fromZero = this.zeroBox.checked;
    this.draw();
  }

  /** Weights can dwarf all that moves. The axis then starts just under the lowest step. */
  floor() {
    const { total, peak } = this.usage;
    const lowest = total.reduce(smaller);
    this.zeroBox.checked = this.fromZero ?? (lowest * 10n < peak * 8n || lowest === peak);
    const floor = this.zeroBox.checked ? 0n : floorUnder(lowest, peak);
    return floor;
  }

  draw() {
    const { model } = this;
    if (this.usage?.run.stepCount !== model.shown.run.stepCount) {
      this.window = [0, model.shown.run.stepCount];
      this.pinned = this.pointed = null;
    }
    this.usage = model.shown;
    const low = this.floor();
    const range = [Number(low), ceilingFor(low, this.usage.peak, model.budget)];
    const width = this.chart.clientWidth;
    const frame = (this.frame = new Frame(width, width < 560 ? 270 : 310, this.window, range, 38));
    this.columns = frame.columns(this.usage.total, 2);
    this.axisNote.textContent = this.scaleNote(low);
    this.cursor = frame.upright(0, "cursor");
    const peakIsLeft = frame.x(this.usage.peakStep) < (frame.box.left + frame.box.right) / 2;
    const side = peakIsLeft ? "end" : "start";
    const budget = () =>
      model.budget !== null && frame.level(model.budget, model.data.budget.text, "limit", side);
    const peak = () => this.peakMark(peakIsLeft);
    const fromTop = model.budget > this.usage.peak ? [budget, peak] : [peak, budget];
    const marks = [this.phases(), this.cursor, fromTop.map((mark) => mark())];
    fill(this.chart, frame.draw(frame.yAxis(), this.bands(), frame.stepAxis(0.5), marks));
    this.chart.setAttribute("aria-valuemax", this.usage.run.stepCount - 1);
    this.drawStep();
  }

  scaleNote(floor) {
    const steps = Math.round((this.frame.right - this.frame.left) / this.columns.length);
    const start = floor ? `It starts at ${formatSize(floor)}. ` : "";
    return (
      start + (steps > 1 ? `Each column is the highest of about ${grouped(steps)} steps.` : "")
    );
  }

  bands() {
    const { frame, columns } = this;
    let heights = columns.map(() => 0n);
    return this.usage.layers.map(({ category, bytes }) => {
      const under = frame.stairs(columns, heights).reverse();
      heights = heights.map((height, index) => height + bytes[columns[index].step]);
      const points = [...frame.stairs(columns, heights), ...under].join(" ");
      return svg("polygon", { points, fill: patternOf(category), "data-category": category });
    });
  }

  /** Forward, backward and so on, named above the chart where there is room. */
  phases() {
    const { frame } = this;
    const phases = withoutRecomputation(this.usage.run.steps.phases);
    let end = 0;
    return (phases.length > 1 ? phases : []).map(([name, steps]) => {
      end += steps;
      const [from, to] = [Math.max(end - steps, frame.left), Math.min(end, frame.right)];
      const [x1, x2] = [frame.x(from) + 1, frame.x(to) - 1];
      const label = Object.hasOwn(PHASE_LABELS, name) ? PHASE_LABELS[name] : name;
      if (!name || x2 - x1 < 6.2 * label.length) return null;
      return [
        svg("line", { class: "axis", x1, x2, y1: 31, y2: 31 }),
        svg("text", { x: (x1 + x2) / 2, y: 26, "text-anchor": "middle" }, label),
      ];
    });
  }

  peakMark(isLeft) {
    const { frame, usage } = this;
    if (usage.peakStep < frame.left || usage.peakStep >= frame.right) return null;
    const [x, y] = [frame.x(usage.peakStep + 0.5), frame.y(usage.peak)];
    const place = {
      x: x + (isLeft ? 9 : -9),
      y: frame.labelAt(y),
      "text-anchor": isLeft ? "start" : "end",
    };
    return [
      svg("circle", { class: "dot", cx: x, cy: y, r: 5 }),
      svg(
        "text",
        { class: "strong haloed", ...place },
        `peak ${this.model.qualifier}${formatSize(usage.peak)}`,
      ),
    ];
  }

  drawStep() {
    const { step, usage, frame } = this;
    const { op, name } = usage.run.node(step);
    for (const end of ["x1", "x2"]) this.cursor.setAttribute(end, frame.x(step + 0.5));
    this.cursor.setAttribute("opacity", step >= frame.left && step < frame.right ? 1 : 0);
    const { data, onStage, qualifier } = this.model;
    const phase = data.phases?.[usage.run.phaseAt(step)];
    const where = `step ${grouped(step)}${onStage}${phase ? `, in ${phase}` : ""}`;
    const title = `${step === usage.peakStep ? `The peak, ${where}` : `At ${where}`}: `;
    const total = usage.total[step];
    this.chart.setAttribute("aria-valuenow", step);
    this.chart.setAttribute(
      "aria-valuetext",
      `${title}${qualifier}${formatSize(total)}, ${op} ${name}`,
    );
    fill(
      this.alive,
      html(
        "h3",
        {},
        title,
        sizeElement(total, qualifier),
        " ",
        html("code", { title: name }, `${op} ${name}`),
      ),
      legend(usage.bandsAt(step)),
      html(
        "ol",
        { "aria-label": "The largest buffers alive, of those that are not resident" },
        aliveRows(usage, step, qualifier),
      ),
    );
  }
}

/** A recomputation is part of the backward pass, and as a band of its own it would be a sliver. */
function withoutRecomputation(phases) {
  const merged = [];
  for (const [phase, steps] of phases) {
    const name = phase === "recompute" ? "backward" : phase;
    if (merged.at(-1)?.[0] === name) merged.at(-1)[1] += steps;
    else merged.push([name, steps]);
  }
  return merged;
}

/** What is resident is the same at every step, so the list is of the rest. */
function aliveRows(usage, step, qualifier) {
  const { run, binding } = usage;
  const moving = run.aliveAt(step).filter((buffer) => !run.resident.has(buffer));
  moving.sort((a, b) => compare(usage.bytesOf(b), usage.bytesOf(a)));
  const rows = moving.slice(0, ALIVE_ROWS).map((buffer) => {
    const tensor = run.occupant(buffer, step);
    const type = tensor === undefined ? null : run.typeOf(tensor);
    const label = Run.label(run.bufferName(buffer, step), run.bufferModule(buffer));
    const [bytes, isExact] = [usage.bytesOf(buffer), type?.exact ?? true];
    return html(
      "li",
      {},
      bytes || isExact
        ? sizeElement(bytes, isExact ? "" : qualifier)
        : html("span", {}, "not known"),
      swatch(run.category(buffer)),
      Object.assign(nameElement(label), { title: label }),
      html("span", { class: "note" }, type && `${type.dtype}${shapeText(type, binding)}`),
    );
  });
  const rest = moving.slice(ALIVE_ROWS).map((buffer) => usage.bytesOf(buffer));
  const more = html("span", { class: "note" }, `${grouped(rest.length)} more`);
  return [rows, rest.length && html("li", {}, sizeElement(sumOf(rest)), html("span"), more)];
}
