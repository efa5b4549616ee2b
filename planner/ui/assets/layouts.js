// What "Make it fit" found. It stays in view while the settings are those that it was asked for,
// or one of its layouts.

const areSame = (a, b) =>
  JSON.stringify(Object.entries(a).sort()) === JSON.stringify(Object.entries(b).sort());

class Layouts {
  /** `apply` takes a layout's settings. */
  constructor(root, { search, stop, apply }) {
    Object.assign(this, { root, search, stop, apply, typed: {}, fields: new Map() });
  }

  /** Makes the fields anew, for a search of other settings. */
  open(specs) {
    const keep = (name, text) => (this.typed[name] = text);
    this.typed = {};
    this.fields = new Map(specs.map((spec) => [spec.name, new Field(spec, keep)]));
    for (const { control, spec } of this.fields.values()) control.standsFor(spec.default);
    this.action = html("button", { type: "submit" });
    this.outcome = html("div");
    const onsubmit = (event) => {
      event.preventDefault();
      if (this.isSearching) this.stop();
      else this.search();
    };
    const fields = [...this.fields.values()].map((field) => field.element);
    const form = html("form", { onsubmit }, fields, this.action);
    fill(this.root, html("h2", {}, "Make it fit"), form, this.outcome);
  }

  begin(settings) {
    Object.assign(this, { asked: settings, found: null, isSearching: true });
    this.action.textContent = "Stop";
    for (const field of this.fields.values()) field.explain();
    fill(this.outcome, html("p", { class: "lead" }, "Searching…"));
    this.root.hidden = false;
  }

  end(...content) {
    this.isSearching = false;
    this.action.textContent = "Search again";
    fill(this.outcome, content);
  }

  failed(errors) {
    for (const [name, field] of this.fields) field.explain(errors[name]);
    const others = Object.entries(errors).filter(([name]) => !this.fields.has(name));
    this.end(others.map(([, text]) => html("p", { class: "error", role: "alert" }, text)));
  }

  show(found) {
    this.found = found;
    this.rows = [];
    for (const [name, { control }] of this.fields) control.standsFor(found.in_force[name] ?? "no limit");
    this.end(
      markElement(found.fits, found.verdict, "p"),
      found.lists.map(([title, layouts]) => this.table(title, layouts)),
      (this.launch = html("div")),
      found.notes.map((note) => html("p", { class: "note" }, "Note: ", note)),
      html("p", { class: "note" }, "The same search:"),
      commandElement(found.command),
    );
  }

  showShrunk({ html: markup, file, command }) {
    const link = file && { class: "download", href: `/shrunk?key=${file.key}`, download: file.name };
    const download = file && html("p", {}, html("a", link, `Download ${file.name}`));
    this.end(download, parsed(markup), commandElement(command));
  }

  table(title, layouts) {
    const hasHost = layouts.some(({ host }) => host !== "0");
    const figures = ["Devices", "Required", "To spare", ...(hasHost ? ["On the host"] : [])];
    const columns = [{ label: "Options" }, ...figures.map((label) => ({ label, number: true })), {}];
    const cells = ({ flags, settings, devices, required, spare, host, launch }) => {
      const apply = button("Apply", () => this.apply(settings));
      this.rows.push({ apply, flags, settings, launch });
      return [
        html("code", {}, flagSpans(flags)),
        grouped(devices),
        sizeElement(BigInt(required)),
        spare,
        ...(hasHost ? [sizeElement(BigInt(host))] : []),
        apply,
      ];
    };
    return [html("h3", {}, title), plainTable(title, columns, layouts.map(cells))];
  }

  /** The calculator has these settings now, which ends any search. */
  follow(settings) {
    if (this.root.hidden) return;
    if (this.isSearching) this.end(html("p", { class: "lead" }, "The search was stopped."));
    const rows = this.found ? this.rows : [];
    for (const { apply, flags, settings: own } of rows) {
      const isApplied = areSame(own, settings);
      apply.textContent = isApplied ? "Applied" : "Apply";
      apply.setAttribute("aria-label", `${apply.textContent} ${flags}`);
      apply.setAttribute("aria-pressed", isApplied);
    }
    const markup = rows.find((row) => areSame(row.settings, settings))?.launch;
    const title = html("summary", {}, "To run the layout that is applied");
    if (this.found) fill(this.launch, markup && html("details", {}, title, parsed(markup)));
    const known = [this.asked, ...rows.map((row) => row.settings)];
    this.root.hidden = !known.some((own) => areSame(own, settings));
  }
}
