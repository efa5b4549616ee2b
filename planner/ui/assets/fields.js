// One field of the form. form.py describes each: its name, label, control, choices and default.

const SLIDER_ENDS = [
  [/batch/i, 1024n],
  [/seq|past|total|length/i, 262144n],
  [/./, 4096n],
];

/** Each makes its `elements`, and can `show` a value and say what an empty one stands for. */
const CONTROLS = {
  text(spec, id, change) {
    const input = html("input", {
      id,
      type: "text",
      spellcheck: false,
      autocapitalize: "off",
      oninput: () => change(input.value, "typing"),
      onchange: () => change(input.value),
    });
    const show = (value) => (input.value = value);
    return { elements: input, input, show, standsFor: (value) => (input.placeholder = value) };
  },

  area(spec, id, change) {
    const oninput = () => change(input.value, "typing");
    const onchange = () => change(input.value);
    const input = html("textarea", { id, rows: 6, spellcheck: false, oninput, onchange });
    return { elements: input, input, show: (value) => (input.value = value), standsFor() {} };
  },

  select(spec, id, change) {
    const empty = !spec.required && html("option", { value: "" });
    const options = spec.choices.map(([value, text]) => html("option", { value }, text));
    const input = html("select", { id, onchange: () => change(input.value) }, empty, options);
    const show = (value) => {
      // An address may have any spelling, and the list must not show another value in its place.
      const isListed = [...input.options].some((option) => option.value === value);
      if (!isListed) input.append(html("option", { value }, value));
      input.value = value;
    };
    const standsFor = (value) => {
      if (empty) empty.textContent = value ? `${value} (default)` : (spec.none ?? "default");
    };
    return { elements: input, input, show, standsFor };
  },

  switch(spec, id, change) {
    const onchange = () => change(input.checked ? "true" : "");
    const input = html("input", { id, type: "checkbox", onchange });
    const show = (value) => (input.checked = /^(true|yes|on)$/i.test(value));
    const standsFor = (value) => (input.indeterminate = Boolean(value) && !input.checked);
    return { elements: input, input, show, standsFor };
  },

  /** While the field is empty, the default's own are ticked, so that a click adds to them. */
  several(spec, id, change) {
    let [own, usual] = ["", ""];
    const onchange = () => {
      const ticked = boxes.flatMap((box) => (box.checked ? [box.value] : []));
      change((own = ticked.join(",")));
    };
    const boxes = spec.choices.map(([value]) =>
      html("input", { type: "checkbox", value, onchange }),
    );
    const labels = boxes.map((box) => html("label", {}, box, box.value));
    const group = { id, class: "several", role: "group", "aria-label": spec.label };
    const input = html("div", group, labels);
    const standsFor = (text) => {
      if (!own) usual = text;
      const names = (own || usual).split(",");
      for (const box of boxes) box.checked = names.includes(box.value) || own.startsWith("all");
    };
    return { elements: input, input, show: (value) => (own = value), standsFor };
  },

  slider(spec, id, change) {
    const exact = CONTROLS.text(spec, id, change);
    const end = SLIDER_ENDS.find(([pattern]) => pattern.test(spec.name))[1];
    const usual = stopsUpTo(/past/i.test(spec.name) ? 0n : 1n, end);
    let stops = usual;
    const slide = (how) => () => {
      exact.show(String(stops[range.valueAsNumber]));
      range.setAttribute("aria-valuetext", exact.input.value);
      change(exact.input.value, how);
    };
    const range = html("input", {
      type: "range",
      "aria-label": `${spec.label}, slider`,
      oninput: slide("sliding"),
      onchange: slide(),
    });
    const place = (text) => {
      const value = parseCount(text);
      if (value === null) return;
      if (!stops.includes(value)) stops = merged(usual, [value]);
      range.max = stops.length - 1;
      range.value = stops.indexOf(value);
      range.setAttribute("aria-valuetext", value);
    };
    place("1");
    return {
      elements: html("div", { class: "slider" }, range, exact.input),
      input: exact.input,
      show: (value) => place(exact.show(value)),
      standsFor: (value) => place(exact.input.value || exact.standsFor(value)),
    };
  },

  file(spec, id, change) {
    const onchange = () => {
      if (picker.files.length) spec.take(picker.files[0]);
      picker.value = "";
    };
    const picker = html("input", { type: "file", accept: spec.accept, hidden: "", onchange });
    const name = html("code");
    const input = button(spec.action, () => picker.click(), { id, "aria-label": spec.action });
    const elements = html("div", { class: "drop" }, input, name, picker);
    const show = (key) => (name.textContent = key.replace(/@\w{12}$/, "") || "or drop it anywhere");
    return { elements, input, show, standsFor() {} };
  },
};

let fieldCount = 0;

class Field {
  constructor(spec, change) {
    const id = `field-${fieldCount++}`;
    this.spec = spec;
    // A browser reports a change also when it takes a focused field out of the page.
    const report = (value, how) => this.element.isConnected && change(spec.name, value, how);
    this.control = CONTROLS[spec.control](spec, id, report);
    this.error = html("p", { class: "error", id: `${id}-error` });
    this.control.input.setAttribute("aria-describedby", `${id}-error ${id}-help`);
    this.element = html(
      "div",
      { class: `field is-${spec.control}`, "data-field": spec.name, title: spec.help },
      spec.label && html("label", { for: id }, spec.label),
      spec.flag && html("code", { class: "flag", "aria-hidden": true }, spec.flag),
      this.control.elements,
      this.error,
      html("p", { class: "help", id: `${id}-help` }, spec.help),
    );
  }

  explain(message) {
    this.error.textContent = message ?? "";
    this.control.input.setAttribute("aria-invalid", Boolean(message));
    if (message) this.element.closest("details")?.setAttribute("open", "");
  }
}
