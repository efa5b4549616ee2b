// Elements and figures. Text only ever enters the page as a text node or an attribute's value.

/** What draws each `data-view`: a function of its element and the model, which returns its redraw. */
const views = {};

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

/** Replaces an element's children. Lists are flattened, and what is falsy is left out. */
function fill(element, ...children) {
  element.replaceChildren(...children.flat(3).filter(Boolean));
  return element;
}

/** After Back, a browser would put old values into fields, beside figures that are for others. */
function html(tag, attributes = {}, ...children) {
  const forgets = tag === "input" || tag === "select" ? { autocomplete: "off" } : {};
  return filled(document.createElement(tag), { ...forgets, ...attributes }, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function button(label, onclick, attributes = {}) {
  return html("button", { type: "button", onclick, ...attributes }, label);
}

/** Buttons of which one is pressed. `options` maps each value to its label. */
function choice(label, options, onChoose) {
  const buttons = Object.entries(options).map(([value, text], index) => {
    const choose = ({ target }) => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === target);
      onChoose(value);
    };
    return button(text, choose, { "aria-pressed": index === 0 });
  });
  return html("div", { class: "joined", role: "group", "aria-label": label }, buttons);
}

const grouped = new Intl.NumberFormat("en-US").format;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/** As the command line writes a size, to the last digit: ties round to even. */
function formatSize(bytes) {
  if (bytes < 0n) return `−${formatSize(-bytes)}`;
  if (bytes >> 100n) return `${grouped(bytes >> 60n)} EiB`;
  const rounded = bytes + bytes / 204799n; // What would print as 1,024.00 takes the next unit.
  const power = Math.min(Math.floor((rounded.toString(2).length - 1) / 10), UNITS.length - 1);
  if (power === 0) return `${bytes} B`;
  const unit = 1n << BigInt(10 * power);
  const twiceRest = ((bytes * 100n) % unit) * 2n;
  let cents = (bytes * 100n) / unit;
  if (twiceRest > unit || (twiceRest === unit && cents % 2n)) cents += 1n;
  return `${grouped(cents / 100n)}.${String(cents % 100n).padStart(2, "0")} ${UNITS[power]}`;
}

function sizeElement(bytes, qualifier = "") {
  const attributes = { value: bytes, title: `${grouped(bytes)} bytes` };
  return html("data", attributes, qualifier && html("small", {}, qualifier), formatSize(bytes));
}

/** A verdict: `holds` is true, false, or null for not known. */
function markElement(holds, text, tag = "span") {
  const status = holds === null ? "open" : holds ? "good" : "bad";
  return html(tag, { class: `mark ${status}${tag === "p" ? " verdict" : ""}` }, text);
}

/** A name from the model, which wraps after its dots and slashes before it wraps elsewhere. */
function nameElement(name) {
  return html(
    "code",
    {},
    name.split(/(?<=[./])/).map((piece) => [piece, html("wbr")]),
  );
}

/** As the command writes a share. It is empty where it would round to nothing. */
function shareText(size, whole) {
  if (!(0n < whole && whole <= 1000n * (size < 0n ? -size : size))) return "";
  const percent = (Number(size) / Number(whole)) * 100;
  const isTie = Math.abs(percent * 4) % 2 === 1; // Only quarters are ties, and go to even.
  return `${(isTie ? Math.round(percent * 5) / 5 : percent).toFixed(1)}%`.replace("-", "−");
}

function plural(count, noun) {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);
const larger = (a, b) => (a > b ? a : b);
const smaller = (a, b) => (a < b ? a : b);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sumOf = (sizes) => sizes.reduce((sum, size) => sum + size, 0n);
const indices = (count) => Array.from({ length: count }, (_, index) => index);

/** The first index of the largest value. */
function indexOfLargest(values) {
  return values.reduce((best, value, index) => (value > values[best] ? index : best), 0);
}

/** Undoes `differences` in runs.py. */
function runningSums(differences) {
  let sum = 0;
  return differences.map((difference) => (sum += difference));
}
