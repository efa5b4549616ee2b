// The arena as a map of time against offset, and the table of its buffers.

const MAP_SHADES = [0.62, 0.46, 0.32, 0.54, 0.39];
const MOST_MARKED = 2000;

views.arena = (root, model) => {
  const map = new ArenaMap(root, model.data.arena);
  model.onFilter = (rows) => map.mark(rows);
  return () => map.draw();
};

views.buffers = (root, model) => {
  const { name, tensors, lower, length, size, offset } = model.data.arena;
  const number = (label, key) => ({ label, key, cell: (row) => grouped(key(row)), number: true });
  const bytes = (row) => BigInt(size[row]);
  const columns = [
    { label: "Buffer", key: (row) => name[row], cell: (row) => nameElement(name[row]) },
    { ...number("Size", bytes), cell: (row) => sizeElement(bytes(row)), largestFirst: true },
    number("Offset", (row) => BigInt(offset[row])),
    number("From step", (row) => BigInt(lower[row])),
    number("Until step", (row) => BigInt(lower[row]) + BigInt(length[row])),
  ];
  if (tensors.some((names) => names.length)) {
    const cell = (row) => sharers(tensors[row], table.words);
    columns.push({ label: "Also holds", cell });
  }
  const table = new PagedTable(root, {
    noun: "buffer",
    columns,
    sortBy: 1,
    searchText: (row) => [name[row], ...tensors[row]].join(" "),
    onFilter: (rows) => model.onFilter(rows),
  });
  table.show(name.length);
  return () => {};
};

/** A buffer can hold hundreds of tensors in turn. The one that was looked for is the one named. */
function sharers(names, words) {
  const isSought = (name) => words.some((word) => name.toLowerCase().includes(word));
  const more = names.length > 1 ? ` and ${grouped(names.length - 1)} more` : "";
  return names.length ? nameElement(`${names.find(isSought) ?? names[0]}${more}`) : "";
}

/** An interval scaled about a point, and kept within its bounds. */
function rescaled([from, to], about, factor, [low, high], least) {
  const width = clamp((to - from) * factor, Math.min(least, high - low), high - low);
  const start = clamp(about - ((about - from) * width) / (to - from), low, high - width);
  return [start, start + width];
}

function shifted([from, to], by, [low, high]) {
  const start = clamp(from + by, low, high - (to - from));
  return [start, start + to - from];
}

class ArenaMap {
  constructor(root, arena) {
    this.arena = arena;
    this.boxes = arena.name.map((_, index) => {
      const [from, low] = [Number(arena.lower[index]), Number(arena.offset[index])];
      return {
        index,
        from,
        to: from + Number(arena.length[index]),
        low,
        high: low + Number(arena.size[index]),
      };
    });
    this.boxes.sort((a, b) => a.from - b.from || a.low - b.low);
    const end = this.boxes.reduce((most, box) => Math.max(most, box.to), this.boxes[0].from + 1);
    const capacity = arena.capacity === null ? null : BigInt(arena.capacity);
    this.whole = [
      [this.boxes[0].from, end],
      [0, Math.max(ceilingFor(0n, BigInt(arena.height), capacity), 1)],
    ];
    this.window = this.whole;
    this.chosen = null;
    this.found = [];
    this.canvas = html("canvas");
    this.chart = html("div", {
      class: "chart map",
      tabindex: 0,
      role: "application",
      "aria-label": "The arena: time against offset",
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      ondblclick: (event) => this.zoom(1 / 2, this.frame.valuesAt(event, this.chart)),
      onwheel: (event) => this.wheel(event),
      onkeydown: onKeys(this.keys()),
    });
    this.caption = html("p", { class: "caption", role: "status" });
    this.timeOnly = html("input", { type: "checkbox" });
    const zoom = zoomButtons(
      (factor) => this.zoom(factor),
      () => this.zoom(Infinity),
    );
    const toolbar = html(
      "div",
      { class: "toolbar" },
      html("label", {}, this.timeOnly, "Zoom in time only"),
      zoom,
    );
    const hint =
      "Drag to move; double-click, or Ctrl and the wheel, to zoom. With the map in focus: " +
      "the arrows move, + and − zoom, 0 shows all, and N and P go from buffer to buffer.";
    root.append(toolbar, this.chart, this.caption, html("p", { class: "hint" }, hint));
  }

  keys() {
    const pan = (across, up) => () => {
      const [steps, offsets] = this.window.map(([from, to]) => to - from);
      this.pan(across * steps * 0.2, up * offsets * 0.2);
    };
    return {
      ArrowLeft: pan(-1, 0),
      ArrowRight: pan(1, 0),
      ArrowUp: pan(0, 1),
      ArrowDown: pan(0, -1),
      "+": () => this.zoom(1 / 2),
      "=": () => this.zoom(1 / 2),
      "-": () => this.zoom(2),
      0: () => this.zoom(Infinity),
      n: () => this.chooseNext(1),
      N: () => this.chooseNext(1),
      p: () => this.chooseNext(-1),
      P: () => this.chooseNext(-1),
    };
  }

  get visible() {
    const [[from, to], [low, high]] = this.window;
    return this.boxes.filter((b) => b.to > from && b.from < to && b.high > low && b.low < high);
  }

  zoom(factor, about = this.window.map(([from, to]) => (from + to) / 2)) {
    const factors = [factor, this.timeOnly.checked && factor < Infinity ? 1 : factor];
    const least = [4, 16];
    this.window = this.window.map((range, axis) =>
      rescaled(range, about[axis], factors[axis], this.whole[axis], least[axis]),
    );
    this.draw();
  }

  pan(...by) {
    this.window = this.window.map((range, axis) => shifted(range, by[axis], this.whole[axis]));
    this.draw();
  }

  wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.zoom(1.01 ** clamp(event.deltaY, -40, 40), this.frame.valuesAt(event, this.chart));
  }

  press(event) {
    this.chart.setPointerCapture(event.pointerId);
    this.held = this.frame.valuesAt(event, this.chart);
    this.chooseAt(this.held);
  }

  move(event) {
    const [step, offset] = this.frame.valuesAt(event, this.chart);
    if (!this.chart.hasPointerCapture(event.pointerId)) this.chooseAt([step, offset]);
    else this.pan(this.held[0] - step, this.held[1] - offset);
  }

  chooseAt([step, offset]) {
    const holds = (box) =>
      box.from <= step && step < box.to && box.low <= offset && offset < box.high;
    this.choose(this.boxes.find(holds) ?? this.chosen);
  }

  chooseNext(by) {
    const { visible } = this;
    const at = visible.indexOf(this.chosen);
    this.choose(visible.at(at < 0 ? Math.min(by, 0) : (at + by) % visible.length) ?? null);
  }

  /** The buffers that the table's filter finds, or null without a filter. */
  mark(rows) {
    const found = new Set(rows);
    this.found = this.boxes.filter((box) => found.has(box.index));
    if (this.found.length === 1) [this.chosen] = this.found;
    if (this.frame) this.drawMarks();
  }

  /** A buffer that is found stays in sight however small it is. */
  outline(box) {
    const { x, y, width, height } = this.rectangle(box);
    const size = { width: Math.max(width, 3), height: Math.max(height, 3) };
    return width > 0 && height >= 0 && svg("rect", { class: "found", x, y, ...size });
  }

  choose(box) {
    if (box === this.chosen) return;
    this.chosen = box;
    this.drawMarks();
  }

  draw() {
    const width = this.chart.clientWidth;
    const frame = (this.frame = new Frame(width, width < 560 ? 320 : 420, ...this.window));
    this.chart.classList.toggle("zoomed", String(this.window) !== String(this.whole));
    const { left, top, bottom } = frame.box;
    const [across, up] = [frame.innerWidth, bottom - top];
    Object.assign(this.canvas, { width: across * devicePixelRatio, height: up * devicePixelRatio });
    const pixels = { left, top, width: across, height: up };
    for (const [name, value] of Object.entries(pixels)) this.canvas.style[name] = `${value}px`;
    const context = this.canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(-left, -top);
    this.paint(context);
    this.drawMarks();
  }

  /** The part of a buffer that is in sight, in pixels. */
  rectangle(box) {
    const { frame } = this;
    const x = frame.x(Math.max(box.from, frame.left));
    const y = frame.y(Math.min(box.high, frame.high));
    const width = frame.x(Math.min(box.to, frame.right)) - x;
    return { x, y, width, height: frame.y(Math.max(box.low, frame.low)) - y };
  }

  paint(context) {
    const style = getComputedStyle(this.chart);
    const colour = style.getPropertyValue("--activations");
    context.font = `11px ${style.getPropertyValue("--mono")}`;
    context.fillStyle = colour;
    const labels = [];
    for (const box of this.visible) {
      const { x, y, width, height } = this.rectangle(box);
      const gap = (extent) => (extent > 4 ? 1 : 0);
      const isNamed =
        width > Math.min(84, 10 + 7 * this.arena.name[box.index].length) && height > 17;
      context.globalAlpha = MAP_SHADES[box.index % MAP_SHADES.length];
      context.fillRect(
        x,
        y,
        Math.max(width - gap(width), 0.5),
        Math.max(height - gap(height), 0.5),
      );
      if (isNamed) labels.push([this.arena.name[box.index], x, y, Math.floor((width - 8) / 6.7)]);
    }
    Object.assign(context, { globalAlpha: 1, fillStyle: style.color });
    for (const [name, x, y, room] of labels) {
      const head = room >> 1;
      const shortened = `${name.slice(0, head)}…${name.slice(head + 1 - room)}`;
      context.fillText(name.length > room ? shortened : name, x + 4, y + 13);
    }
  }

  drawMarks() {
    const { frame, arena, chosen } = this;
    frame.labelled = [];
    const [height, bound] = [BigInt(arena.height), BigInt(arena.bound)];
    const capacity = arena.capacity === null ? null : BigInt(arena.capacity);
    const inSight = (bytes) => frame.low <= Number(bytes) && Number(bytes) <= frame.high;
    const isApart = Math.abs(frame.y(bound) - frame.y(height)) > 14;
    const box = chosen && this.rectangle(chosen);
    const marks = [
      inSight(height) && frame.level(height, `arena ${formatSize(height)}`, "guide", "end"),
      inSight(bound) && isApart && frame.level(bound, "lower bound", "guide", "end"),
      capacity !== null &&
        capacity >= 0n &&
        frame.level(capacity, `room for ${formatSize(capacity)}`),
      this.found.slice(0, MOST_MARKED).map((found) => this.outline(found)),
      box && box.width > 0 && box.height >= 0 && svg("rect", { class: "chosen", ...box }),
    ];
    this.marks?.remove();
    this.marks = frame.draw(frame.yAxis(false), frame.stepAxis(), marks);
    if (!this.canvas.isConnected) this.chart.append(this.canvas);
    this.chart.append(this.marks);
    fill(this.caption, chosen ? this.describe(chosen.index) : "Point at a buffer to name it.");
  }

  describe(index) {
    const { name, lower, length, size, offset } = this.arena;
    const [from, bytes] = [BigInt(lower[index]), BigInt(size[index])];
    const steps = `from step ${grouped(from)} until step ${grouped(from + BigInt(length[index]))}`;
    const place = ` at offset ${grouped(BigInt(offset[index]))}, ${steps}`;
    return [html("code", {}, name[index]), ": ", sizeElement(bytes), place];
  }
}
