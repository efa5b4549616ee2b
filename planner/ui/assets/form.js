// The form of one mode: a few fields in view, and the rest in groups that say what is set in them.

const NONE = { device: "none: only the sizes", max: "none" };
const NO_LORA = ["lora", "lora_targets", "lora_dtype", "lora_dropout", "weights", "unquantised"];
const emptied = (names) => Object.fromEntries(names.map((name) => [name, ""]));

/** What a newcomer looks for by name. Each stands for fields below, whose values `now` gives. */
const TRAINING_SWITCHES = {
  LoRA: {
    isOn: (now) => Number(now("lora")) > 0,
    changes: (on) => (on ? { lora: "16" } : emptied(NO_LORA)),
  },
  QLoRA: {
    isOn: (now) => Number(now("lora")) > 0 && now("weights") === "nf4",
    changes: (on, now) =>
      on
        ? { lora: Number(now("lora")) > 0 ? now("lora") : "16", weights: "nf4" }
        : emptied(["weights", "unquantised"]),
  },
  "Gradient checkpointing": {
    isOn: (now) => !["", "none"].includes(now("recompute")),
    changes: (on) => ({ recompute: on ? "full" : "none" }),
  },
};

class Form {
  /** `change` takes a field's name, its text and how it was edited. `apply` takes
   * several settings at once, and `take` a file. */
  constructor(root, setup, { change, apply, take }) {
    Object.assign(this, { root, setup, change, apply, take });
  }

  make(specs) {
    return specs.map((spec) => {
      const field = new Field({ none: NONE[spec.name], ...spec }, this.change);
      this.fields.set(spec.name, field);
      return field.element;
    });
  }

  subjectFields(mode) {
    const { models, pasted } = this.setup;
    const file = { control: "file", take: this.take };
    if (mode === "analyze") {
      return [{ ...file, name: "file", label: "Model", action: "Choose an ONNX or .tflite file" }];
    }
    const presets = models.filter((name) => name !== pasted).map((name) => [name, name]);
    const choices = [[pasted, "Your own config.json…"], ...presets];
    return [
      { name: "model", label: "Model", control: "select", required: true, choices },
      { name: "config", label: "Paste its config.json", control: "area" },
      { ...file, name: "config_file", action: "Choose a config.json", accept: ".json" },
    ];
  }

  build(mode) {
    const { in_view: inView, groups } = this.setup.modes[mode];
    Object.assign(this, { mode, fields: new Map(), ownSpecs: [], inForce: {} });
    this.own = html("div", { class: mode === "analyze" ? null : "numbers" });
    const group = ([title, specs]) => {
      const summary = html("summary", {}, title, html("span", { class: "note" }));
      const own = title === this.setup.numbers && this.own;
      return specs.length && html("details", {}, summary, own, this.make(specs));
    };
    const first = [this.make(this.subjectFields(mode)), this.switchRow(mode), this.make(inView)];
    const top = html("div", { class: "in-view" }, first, mode === "analyze" && this.own);
    fill(this.root, top, groups.map(group));
  }

  switchRow(mode) {
    const now = (name) => this.settings[name] ?? this.inForce[name] ?? "";
    this.switches = Object.entries(mode === "train" ? TRAINING_SWITCHES : {}).map(([name, own]) => {
      const onchange = () => this.apply(own.changes(box.checked, now));
      const box = html("input", { type: "checkbox", onchange });
      return { label: html("label", {}, box, name), update: () => (box.checked = own.isOn(now)) };
    });
    const labels = this.switches.map(({ label }) => label);
    const group = { class: "several switches", role: "group", "aria-label": "How it is trained" };
    return labels.length && html("div", group, labels);
  }

  /** The fields that only the model decides: a transformer's numbers, or a graph's dimensions. */
  showOwn(specs, settings) {
    if (JSON.stringify(specs) === JSON.stringify(this.ownSpecs)) return;
    for (const { name } of this.ownSpecs) this.fields.delete(name);
    this.ownSpecs = specs;
    fill(this.own, this.make(specs));
    for (const { name } of specs) this.fields.get(name).control.show(settings[name] ?? "");
    this.describe(settings);
  }

  /** The field that is being edited keeps its text. */
  show(settings, edited) {
    if (settings.mode !== this.mode) this.build(settings.mode);
    for (const [name, { control }] of this.fields) {
      if (name !== edited) control.show(settings[name] ?? "");
    }
    this.describe(settings);
  }

  /** `inForce` has what the latest answer took for each empty field. */
  describe(settings, inForce = this.inForce) {
    Object.assign(this, { settings, inForce });
    for (const { update } of this.switches) update();
    for (const [name, { control, spec, element }] of this.fields) {
      control.standsFor(inForce[name] ?? spec.default ?? "");
      element.classList.toggle("set", name in settings);
      if (name.startsWith("config")) element.hidden = settings.model !== this.setup.pasted;
    }
    for (const group of this.root.querySelectorAll("details")) {
      const names = [...group.querySelectorAll(".set")].map((field) => field.dataset.field);
      const words = names.map((name) => `${name.replace(/^set\./, "")} ${settings[name]}`);
      group.querySelector("summary .note").textContent = words.join(", ");
    }
  }

  explain(errors) {
    for (const [name, field] of this.fields) field.explain(errors[name]);
  }

  /** Flags as a table of alternatives writes them: `--zero 3 --sequence-parallel`. */
  settingsOf(flags) {
    const byFlag = new Map([...this.fields.values()].map(({ spec }) => [spec.flag, spec.name]));
    const pairs = [...flags.matchAll(/(--[\w-]+)(?: (?!--)(\S+))?/g)];
    if (!pairs.length || !pairs.every(([, flag]) => byFlag.has(flag))) return null;
    return Object.fromEntries(pairs.map(([, flag, value]) => [byFlag.get(flag), value ?? "true"]));
  }
}
