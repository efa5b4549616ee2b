// A slider and an exact field for each free dimension, and what the reader must know about them.

const LARGEST_DIMENSION = 1n << 128n;
const LARGEST_STOP = 1n << 40n;
const MOST_THAT_STICK = 3;
const POOL_NOTE =
  "The pool is sized before any request comes, so the peak, the timeline and the treemap do " +
  "not follow the sliders. The verdict and the bars do.";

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
  const verdict = verdictOf(model);
  const peak = `${model.qualifier}${formatSize(model.fullest.peak)}`;
  if (verdict === null) return peak;
  const word = verdict.fits === null ? "not settled" : verdict.fits ? "fits" : "over";
  return markElement(verdict.fits, model.data.pool ? word : `${peak}, ${word}`);
}

function remarks({ data, binding, moved }) {
  const ties = data.sizes.tied.map(({ name, formula, size }) =>
    html("p", { class: "hint" }, html("code", {}, `${name} = ${formula} = ${binding.at(size)}`)),
  );
  const pool = data.pool && html("p", { class: "hint" }, POOL_NOTE);
  const cautions = [...binding.advice.map((rule) => rule.reason), ...(moved ? data.caveats : [])];
  return [ties, pool, cautions.map((text) => html("p", { class: "notice" }, text))];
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

class Slider {
  constructor(model, { name, low, start }, index) {
    Object.assign(this, { model, name, index, low: BigInt(low) });
    this.stops = stopsUpTo(this.low, larger(BigInt(start) * 32n, 256n));
    const id = `dimension-${index}`;
    this.range = html("input", { type: "range", id, oninput: () => this.slide() });
    this.field = html("input", {
      type: "text",
      inputmode: "numeric",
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
    if (model.budget === null || model.violation || others === this.others) return;
    this.others = others;
    const isPast = (value) => {
      const binding = model.binding.with(index, value);
      return !binding.violation && isPastBudget(model, binding);
    };
    const first = stopsUpTo(this.low, LARGEST_STOP).find(isPast) ?? 0n;
    this.stops = [...new Set([...this.stops, ...stopsUpTo(this.low, first * 2n)])].sort(compare);
  }

  type() {
    const digits = this.field.value.replace(/[\s_]|,(?=\d{3})/g, "");
    const value = /^\d{1,40}$/.test(digits) ? BigInt(digits) : -1n;
    if (this.low <= value && value <= LARGEST_DIMENSION) return this.set(value);
    this.field.setAttribute("aria-invalid", true);
    const zero = value === 0n ? " This page's sizes do not hold at 0: plan that case itself." : "";
    this.field.setCustomValidity(`Give a whole number from ${this.low}.${zero}`);
    this.field.reportValidity();
  }

  update() {
    const value = this.model.binding.values[this.index];
    this.reachPastBudget();
    if (!this.stops.includes(value)) this.stops = [...this.stops, value].sort(compare);
    this.range.max = this.stops.length - 1;
    this.range.value = this.stops.indexOf(value);
    this.range.setAttribute("aria-valuetext", grouped(value));
    this.field.value = value;
    this.field.removeAttribute("aria-invalid");
    this.field.setCustomValidity("");
  }
}
