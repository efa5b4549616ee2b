// A slider and an exact field for each free dimension, and what the reader must know about them.

const LARGEST_DIMENSION = 1n << 128n;
const LARGEST_STOP = 1n << 40n;
const MOST_THAT_STICK = 3;
const POOL_NOTE =
  "The pool is sized before any request comes, so the peak, the timeline and the treemap do " +
  "not follow the sliders.";

views.sliders = (root, model) => {
  const { sliders, frozen, chosen } = model.data.sizes;
  const startNote =
    chosen && `Some dimensions were given no value. The page starts from ${chosen}.`;
  if (!sliders.length) {
    if (model.data.sizes.planned) root.append(html("p", {}, [startNote, frozen].join(" ").trim()));
    return () => {};
  }
  const controls = sliders.map((slider, index) => new Slider(model, slider, index));
  const readout = html("output", { class: "readout" });
  const reset = button("Reset", () => model.bind(model.start));
  const notes = html("div", { role: "status" });
  root.classList.toggle("few", sliders.length <= MOST_THAT_STICK);
  const grid = html(
    "div",
    { class: "slider-grid" },
    controls.map((control) => control.element),
  );
  const end = html("div", { class: "slider-end" }, readout, reset);
  root.append(html("div", { class: "slider-row" }, grid, end), notes);
  const longest = Math.max(...sliders.map(({ name }) => name.length));
  root.classList.toggle("long-names", longest > 8);
  root.style.setProperty("--name-width", `${Math.min(longest, 24)}ch`);

  const redraw = () => {
    for (const control of controls) control.update();
    reset.setAttribute("aria-disabled", !model.moved);
    fill(readout, readoutOf(model));
    const start = startNote && !model.moved && html("p", { class: "notice" }, startNote);
    fill(notes, start, model.violation ? repairs(model, controls) : remarks(model));
  };
  return Object.assign(redraw, { evenIfForbidden: true });
};

/** The answer in brief, which stays in sight with the sliders. */
function readoutOf(model) {
  if (model.violation?.needs_planning) return markElement(null, "not settled");
  if (model.violation) return markElement(false, "not allowed");
  const [verdict, { required, qualifier }] = [verdictOf(model), model];
  const { label, bytes } = required ?? { label: "Peak", bytes: model.peak };
  const size = html("span", {}, `${label} ${qualifier}${formatSize(bytes)}`);
  return [size, " ", verdict && fitMark(verdict.fits)];
}

function remarks({ data, binding, moved, start }) {
  // The largest value of a dimension was found with the others where they start.
  const holds = (own) => start.every((value, at) => at === own || value === binding.values[at]);
  const largest = data.stops.map(({ remark }, index) => holds(index) && remark).filter(Boolean);
  const ties = data.sizes.tied.map(({ name, formula, size }) =>
    html("p", { class: "hint" }, html("code", {}, `${name} = ${formula} = ${binding.at(size)}`)),
  );
  const pool = data.has_pool && html("p", { class: "hint" }, POOL_NOTE);
  const cautions = [...binding.advice.map((rule) => rule.reason), ...(moved ? data.caveats : [])];
  const limits = largest.length && html("p", { class: "largest" }, largest.join(" "));
  return [limits, ties, pool, cautions.map((text) => html("p", { class: "notice" }, prose(text)))];
}

function repairs(model, controls) {
  const offers = controls.map((control) => {
    const value = model.binding.nearestAllowed(control.index);
    const take = () => {
      control.set(value);
      control.field.focus();
    };
    return value !== null && button(`Use ${control.name}=${value}`, take);
  });
  return html("p", { class: "notice" }, `No figures: ${model.violation.reason}.`, offers);
}

/** 1, 2, 3, 4, 6, 8, 12 and so on: the powers of two and the values half way between them. */
function stopsUpTo(low, high) {
  const stops = [0n, 1n];
  for (let power = 2n; power <= high; power *= 2n) stops.push(power, (power * 3n) / 2n);
  return stops.filter((stop) => low <= stop && stop <= high);
}

const merged = (...lists) => [...new Set(lists.flat())].sort(compare);

/** A count as the commands read it, such as 4,096 or 8k. It is null for any other text. */
function parseCount(text) {
  const plain = text.replace(/[\s_]|,(?=\d{3})/g, "");
  const [, whole, part = "", unit] = /^(\d{1,40})(?:\.(\d{1,9})(?=[km]))?([km]?)$/i.exec(plain) ?? [];
  if (!whole) return null;
  const scaled = BigInt(whole + part) << { "": 0n, k: 10n, m: 20n }[unit.toLowerCase()];
  const tens = 10n ** BigInt(part.length);
  return scaled % tens ? null : scaled / tens;
}

class Slider {
  constructor(model, { name, low, start }, index) {
    Object.assign(this, { model, name, index, low: BigInt(low) });
    const { values, are_all: areAll } = model.data.stops[index];
    const usual = areAll ? [] : stopsUpTo(this.low, larger(BigInt(start) * 32n, 256n));
    this.lasting = merged(usual, values.map(BigInt));
    this.isPlanned = areAll;
    const id = `dimension-${index}`;
    this.range = html("input", { type: "range", id, oninput: () => this.slide() });
    this.field = html("input", {
      type: "text",
      "aria-label": `${name}, exactly`,
      onchange: () => this.type(),
    });
    const label = html("label", { for: id }, name);
    this.element = html("div", { class: "slider" }, label, this.range, this.field);
  }

  set(value) {
    this.model.bind(this.model.binding.values.with(this.index, value));
  }

  slide() {
    this.set(this.stops[this.range.valueAsNumber]);
  }

  /** The scale ends past the budget. It depends only on the other sliders, so a drag keeps it. */
  reachPastBudget() {
    const { model, index } = this;
    const others = String(model.binding.values.with(index, 0n));
    const { room, peaks } = model.data.by_peak;
    if (this.isPlanned || !room || model.violation || others === this.others) return;
    this.others = others;
    const isPast = (value) => {
      const binding = model.binding.with(index, value);
      return !binding.violation && peaks.some((peak) => binding.at(peak) > BigInt(room));
    };
    const first = stopsUpTo(this.low, LARGEST_STOP).find(isPast) ?? 0n;
    this.lasting = merged(this.lasting, stopsUpTo(this.low, first * 2n));
  }

  type() {
    const value = parseCount(this.field.value) ?? -1n;
    if (this.low <= value && value <= LARGEST_DIMENSION) return this.set(value);
    this.field.setAttribute("aria-invalid", true);
    const zero = value === 0n ? " This page's sizes do not hold at 0: plan that case itself." : "";
    this.field.setCustomValidity(`Give a whole number from ${this.low}.${zero}`);
    this.field.reportValidity();
  }

  update() {
    const value = this.model.binding.values[this.index];
    this.reachPastBudget();
    this.stops = merged(this.lasting, [value]);
    this.range.max = this.stops.length - 1;
    this.range.value = this.stops.indexOf(value);
    this.range.setAttribute("aria-valuetext", grouped(value));
    this.field.value = value;
    this.field.removeAttribute("aria-invalid");
    this.field.setCustomValidity("");
  }
}
