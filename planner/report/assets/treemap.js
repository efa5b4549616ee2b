// The peak, or what is saved, as nested rectangles: category, then module, then tensor.

const MOST_TILES = 130;
const TILE_HEADER = 22;
const TILE_LEVELS = 3;
const SUBJECTS = { peak: "The peak", moving: "Not resident at the peak", saved: "Saved" };

views.treemap = (root, model) => {
  const treemap = new Treemap(root, model);
  model.onFilter = (buffers) => treemap.mark(buffers);
  return () => treemap.draw();
};

/** `layers.3.attention.q` is layers.3, attention, q. Without numbers, all layers are one. */
function modulePath(module, withNumbers) {
  const path = [];
  for (const word of module.split(/[./]/).filter(Boolean)) {
    if (/^\d+$/.test(word) && path.length) path.push(`${path.pop()}.${withNumbers ? word : "*"}`);
    else path.push(word);
  }
  return path;
}

/** The part of a tensor's name that the boxes around it do not already say. */
function ownName({ name, module, path }) {
  const isWhole = path.slice(1).join(".") === module;
  return isWhole && name.startsWith(`${module}.`) ? name.slice(module.length + 1) : name;
}

/** Items that share the start of their `path`. Its children are worked out when first drawn. */
class Group {
  constructor(name, items, depth, category = items[0]?.category) {
    Object.assign(this, { name, items, depth, category });
    this.bytes = sumOf(items.map((item) => item.bytes));
  }

  get children() {
    return (this.known ??= this.depth === null ? [] : this.split());
  }

  split() {
    const branches = new Map();
    const children = [];
    for (const item of this.items) {
      const name = item.path[this.depth];
      if (name === undefined) children.push(new Group(ownName(item), [item], null));
      else if (branches.has(name)) branches.get(name).push(item);
      else branches.set(name, [item]);
    }
    for (const [name, items] of branches) children.push(this.branch(name, items));
    children.sort((a, b) => compare(b.bytes, a.bytes));
    if (children.length <= MOST_TILES) return children;
    const rest = children.splice(MOST_TILES - 1);
    const others = new Group(
      `${grouped(rest.length)} more`,
      rest.flatMap((g) => g.items),
      this.depth,
    );
    return [...children, Object.assign(others, { isRest: true })];
  }

  /** A module that holds only one other module is shown as that one. */
  branch(name, items) {
    let depth = this.depth + 1;
    const next = () => items[0].path[depth];
    while (this.depth > 0 && next() !== undefined && items.every((i) => i.path[depth] === next())) {
      name = `${name}.${next()}`;
      depth += 1;
    }
    return new Group(name, items, depth);
  }
}

/** Bruls, Huizing and van Wijk's squarified layout: a box for each weight, largest first. */
function squarified(weights, { x, y, width, height }) {
  const boxes = [];
  let left = weights.reduce((sum, weight) => sum + weight, 0);
  while (boxes.length < weights.length) {
    const isWide = width >= height;
    const [side, length] = isWide ? [height, width] : [width, height];
    const row = nextRow(weights.slice(boxes.length), side, length, left);
    const sum = row.reduce((a, b) => a + b);
    const thickness = length * Math.min(sum / Math.max(left, sum), 1);
    let along = 0;
    for (const weight of row) {
      const extent = (side * weight) / sum;
      boxes.push(
        isWide
          ? { x, y: y + along, width: thickness, height: extent }
          : { x: x + along, y, width: extent, height: thickness },
      );
      along += extent;
    }
    if (isWide) [x, width] = [x + thickness, width - thickness];
    else [y, height] = [y + thickness, height - thickness];
    left -= sum;
  }
  return boxes;
}

/** A row takes weights for as long as that brings its worst box nearer to a square. */
function nextRow(weights, side, length, total) {
  const worst = (row) => {
    const sum = row.reduce((a, b) => a + b);
    const ratios = row.map((weight) => (length * sum * sum) / (total * side * weight));
    return Math.max(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
  };
  let count = 1;
  while (
    count < weights.length &&
    worst(weights.slice(0, count + 1)) <= worst(weights.slice(0, count))
  ) {
    count += 1;
  }
  return weights.slice(0, count);
}

/** A size is shown whole or not at all, since part of a number reads as another number. */
function tileLines(name, size, width, isOneLine) {
  const holds = (text) => 6.8 * text.length + 16 <= width;
  if (!isOneLine) return holds(size.textContent) ? [name, size] : [name];
  return holds(`${name} ${size.textContent}`) ? [[name, " ", size]] : [name];
}

class Treemap {
  constructor(root, model) {
    Object.assign(this, { model, subject: "peak", grouping: "part", trail: [] });
    const set = (name) => (value) => {
      Object.assign(this, { [name]: value, trail: [] });
      this.draw();
    };
    const { saved } = model.runs[0];
    const second = saved ? { saved: "Saved for backward" } : { moving: "Without what is resident" };
    const subjects = { peak: "At the peak", ...second };
    const groupings = { part: "Layers together", layer: "Each layer" };
    const hasLayers = model.runs.some((run) => run.modules.some((m) => /[./]\d+([./]|$)/.test(m)));
    this.nav = html("nav", { class: "trail", "aria-label": "Where in the treemap" });
    const back = onKeys({ Escape: () => this.open(this.trail.slice(0, -1)) });
    this.map = html("div", { class: "treemap", tabindex: -1, onkeydown: back });
    const toolbar = [
      this.nav,
      html("span", { class: "end" }),
      choice("What to show", subjects, set("subject")),
      hasLayers && choice("Grouping", groupings, set("grouping")),
    ];
    const hint = "Click a box, or press Enter on it, to look inside. Escape goes back.";
    root.append(
      html("div", { class: "toolbar" }, toolbar),
      this.map,
      html("p", { class: "hint" }, hint),
    );
  }

  items() {
    const usage = this.model.shown;
    const { run, peakStep } = usage;
    const atPeak = (buffer) => ({
      buffer,
      name: run.bufferName(buffer, peakStep),
      module: run.bufferModule(buffer),
      category: run.category(buffer),
      bytes: usage.bytesOf(buffer),
    });
    const counts = (buffer) => this.subject === "peak" || !run.resident.has(buffer);
    const items =
      this.subject === "saved"
        ? usage.saved.items.map((item) => ({ ...item, category: "activations" }))
        : run.aliveAt(peakStep).filter(counts).map(atPeak);
    for (const item of items) {
      const { label } = CATEGORIES[item.category];
      item.path = [label, ...modulePath(item.module, this.grouping === "layer")];
    }
    return items.filter((item) => item.bytes > 0n);
  }

  /** The buffers that the tensor table's filter finds, or null without a filter. */
  mark(buffers) {
    if (!buffers && !this.found) return;
    this.found = buffers;
    this.draw();
  }

  open(trail) {
    this.trail = trail;
    this.draw();
    (this.map.querySelector("button") ?? this.map).focus({ preventScroll: true });
  }

  /** The groups from the top to the one that is open, as far as they exist at these values. */
  opened() {
    const name = `${SUBJECTS[this.subject]}${this.model.onStage}`;
    const groups = [new Group(name, this.items(), this.subject === "saved" ? 1 : 0)];
    for (const step of this.trail) {
      const next = groups
        .at(-1)
        .children.find((child) => child.name === step && child.depth !== null);
      if (!next) break;
      groups.push(next);
    }
    this.trail = this.trail.slice(0, groups.length - 1);
    return groups;
  }

  draw() {
    const groups = this.opened();
    const current = groups.at(-1);
    const above = groups
      .slice(0, -1)
      .map((group, depth) => [
        button(group.name, () => this.open(this.trail.slice(0, depth))),
        html("span", { "aria-hidden": true }, "›"),
      ]);
    const here = html(
      "span",
      { "aria-current": true },
      `${current.name}: `,
      sizeElement(current.bytes, this.model.qualifier),
    );
    fill(this.nav, above, here);
    const box = { x: 0, y: 0, width: this.map.clientWidth, height: this.map.clientHeight };
    fill(this.map, this.tiles(current, box, this.trail, 1));
  }

  tiles(group, box, trail, level) {
    const boxes = squarified(
      group.children.map((child) => Number(child.bytes)),
      box,
    );
    return group.children.flatMap((child, index) => {
      const { x, y, width, height } = boxes[index];
      const path = child.depth === null ? trail : [...trail, child.name];
      const hasRoom = level < TILE_LEVELS && width > 70 && height > 2.6 * TILE_HEADER;
      const isSplit =
        hasRoom && !child.isRest && child.children.length > 0 && child.items.length > 1;
      const inner = {
        x: x + 4,
        y: y + TILE_HEADER,
        width: width - 8,
        height: height - TILE_HEADER - 4,
      };
      if (level > 1 && Math.min(width, height) < 2) return [];
      const tile = this.tile(child, boxes[index], path, level, isSplit);
      const inside = isSplit ? this.tiles(child, inner, path, level + 1) : [];
      // The innermost box that is drawn stands for what is found in it.
      const isFound = this.found && child.items.some((item) => this.found.has(item.buffer));
      if (isFound && !inside.some((box) => box.matches(".found"))) tile.classList.add("found");
      return [tile, ...inside];
    });
  }

  /** Only the top level takes the focus: the rest is reached by opening it. */
  tile(group, { x, y, width, height }, path, level, isSplit) {
    const { fill: tint } = CATEGORIES[group.category];
    const label = `${group.name}: ${formatSize(group.bytes)}`;
    const isTiny = width < 48 || height < 19;
    const size = sizeElement(group.bytes);
    size.removeAttribute("title");
    const lines = tileLines(group.name, size, width, isSplit || height < 38);
    const depth = level === 1 ? "top" : level === TILE_LEVELS ? "inner leaf" : "inner";
    const attributes = {
      class: `tile ${depth}${isTiny ? " tiny" : ""}`,
      "data-fill": tint,
      title: label,
      onclick: () => this.open(path),
      ...(level === 1 ? { type: "button", "aria-label": label } : { "aria-hidden": true }),
    };
    const text = !isTiny && lines.map((line) => html("span", {}, line));
    const element = html(level === 1 ? "button" : "div", attributes, text);
    const pixels = { left: x, top: y, width, height };
    for (const [name, value] of Object.entries(pixels)) element.style[name] = `${value}px`;
    if (tint !== "activations") element.style.setProperty("--tint", `var(--${tint})`);
    return element;
  }
}
