// The settings, which live in the address, and what happens when they change.

const SLOW_MS = 250;
const TYPING_MS = 350;
const PATIENCE_MS = 400;
const SHARED_BY_MODELS = /^(model|config|set(\..*)?|batch|seq|device|budget)$/;
const OF_A_MODEL = /^(set|dims|inputs|max|sweep)(\.|$)/;

const withoutEmpty = (settings) =>
  Object.fromEntries(Object.entries(settings).filter(([, text]) => text.trim()));
const only = (settings, keeps) =>
  Object.fromEntries(Object.entries(settings).filter(([name]) => keeps(name)));

const subjectOf = ({ mode, file }) => `${mode} ${file}`;

/** Windows saves text as UTF-16 too. */
async function textOf(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()];
  return new TextDecoder(encoding ?? "utf-8").decode(bytes);
}

class Calculator {
  constructor(setup) {
    Object.assign(this, { setup, asker: new Asker(), saver: new Asker(), byMode: {} });
    const [change, take] = [(...edit) => this.change(...edit), (file) => this.take(file)];
    const apply = (changes) => this.go({ ...this.settings, ...changes });
    this.form = new Form(byId("fields"), setup, { change, apply, take });
    this.results = new Results((flags) => this.offer(flags));
    this.pin = new Pin(byId("pinned"), (settings) => this.go(settings));
    this.layouts = new Layouts(byId("layouts"), {
      search: () => this.search(),
      stop: () => this.ask(),
      apply: (settings) => this.go(settings),
    });
    const titles = Object.entries(setup.modes).map(([mode, { title }]) => [mode, title]);
    fill(
      byId("modes"),
      choice("What to plan", Object.fromEntries(titles), (mode) => this.switchTo(mode)),
    );
    this.listen();
    this.readAddress();
  }

  listen() {
    const toAnswer = () => {
      byId("result").scrollIntoView();
      byId("result").focus({ preventScroll: true });
    };
    const clicks = {
      skip: toAnswer,
      brief: toAnswer,
      reset: () =>
        this.go(only(this.settings, (name) => /^(mode|model|config|file|device)$/.test(name))),
      fit: () => {
        if (!this.isCurrent) return;
        if (byId("layouts").hidden) this.layouts.open(this.setup.searches[this.settings.mode]);
        this.search();
      },
      pin: () => this.isCurrent && this.pin.set(this.pin.present),
      save: () => this.isCurrent && this.save(),
    };
    for (const [id, action] of Object.entries(clicks)) byId(id).addEventListener("click", action);
    byId("form").addEventListener("submit", (event) => event.preventDefault());
    addEventListener("popstate", () => this.readAddress());
    const hasFiles = (event) => event.dataTransfer.types.includes("Files");
    addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
    addEventListener("drop", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      this.take(event.dataTransfer.files[0]);
    });
    new IntersectionObserver(
      ([{ isIntersecting }]) => byId("brief").classList.toggle("beside-answer", isIntersecting),
      { rootMargin: "0px 0px -35% 0px" },
    ).observe(byId("result"));
  }

  readAddress() {
    // A field reports what was typed in it when it loses the focus, which must not be later.
    this.isLeaving = true;
    if (document.activeElement.matches("input[type=text], textarea")) document.activeElement.blur();
    this.isLeaving = false;
    const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    const { start, modes } = this.setup;
    const known = Object.hasOwn(modes, given.mode)
      ? given
      : { ...start, ...given, mode: start.mode };
    this.editing = this.lastEdited = null;
    this.use(withoutEmpty(known));
    this.writeAddress(true);
    this.ask();
  }

  writeAddress(replaces) {
    const address = `#${new URLSearchParams(this.settings)}`;
    if (address !== location.hash)
      history[replaces ? "replaceState" : "pushState"](null, "", address);
  }

  use(settings, edited) {
    this.settings = this.byMode[settings.mode] = settings;
    if (settings.mode !== "analyze") this.ofTransformer = settings;
    const modes = Object.keys(this.setup.modes);
    byId("modes")
      .querySelectorAll("button")
      .forEach((tab, index) => tab.setAttribute("aria-pressed", modes[index] === settings.mode));
    this.form.show(settings, edited);
  }

  go(settings) {
    this.editing = this.lastEdited = null;
    this.use(withoutEmpty(settings));
    this.writeAddress(false);
    this.ask();
  }

  /** Each mode keeps its own options. Training and serving share the model and its sizes. */
  settingsFor(mode) {
    const fresh = mode === "analyze" ? {} : this.setup.fresh;
    const own = { mode, ...(this.byMode[mode] ?? fresh) };
    if (mode === "analyze" || !this.ofTransformer) return own;
    const isShared = (name) => SHARED_BY_MODELS.test(name);
    return { mode, ...only(this.ofTransformer, isShared), ...only(own, (name) => !isShared(name)) };
  }

  switchTo(mode) {
    if (mode !== this.settings.mode) this.go(this.settingsFor(mode));
  }

  /** `how` is "typing" or "sliding" while an edit goes on. All of one edit is one step for Back. */
  change(name, text, how) {
    if (this.isLeaving) return;
    const isNewModel = /^(model|config)$/.test(name) && text !== this.settings[name];
    const rival = text && { device: "budget", budget: "device" }[name];
    const stays = (other) =>
      other !== rival && !(isNewModel && (OF_A_MODEL.test(other) || (other === "config" && name === "model")));
    const changes = { ...this.displacedDevice(name, text), [name]: text };
    const settings = withoutEmpty({ ...only(this.settings, stays), ...changes });
    const isSame = JSON.stringify(settings) === JSON.stringify(this.settings);
    if (!isSame) this.lastEdited = name;
    this.use(settings, name);
    // Browsers limit how often an address may change, and a drag would pass that.
    if (how !== "sliding") this.writeAddress(this.editing === name);
    this.editing = how === "typing" && (this.editing === name || !isSame) ? name : null;
    if (isSame && (how || !this.isWaiting)) return;
    if (how) this.askSoon(how);
    else this.ask();
  }

  /** A budget takes the device's place, and gives it back when it is cleared. */
  displacedDevice(name, text) {
    const { mode, budget, device = "" } = this.settings;
    const key = mode === "analyze" ? "device of a graph" : "device of a transformer";
    if (name === "budget" && text.trim() && !budget) sessionStorage.setItem(key, device);
    const isCleared = name === "budget" && !text.trim() && budget && !device;
    return isCleared ? { device: sessionStorage.getItem(key) ?? "" } : {};
  }

  /** Typing waits for a pause. A drag waits for the answer under way, or it would never see one. */
  askSoon(how) {
    this.setState("busy");
    this.tell("Planning");
    this.layouts.follow(this.settings);
    if (how === "sliding" && !this.isUnderWay) return this.ask();
    if (how === "typing") this.asker.drop();
    else if (this.isWaiting) return;
    clearTimeout(this.timer);
    this.isWaiting = how;
    this.timer = setTimeout(() => this.ask(), how === "typing" ? TYPING_MS : PATIENCE_MS);
  }

  ask() {
    const { settings, form, results } = this;
    clearTimeout(this.timer);
    Object.assign(this, { isWaiting: false, isUnderWay: true });
    this.setState("busy");
    this.tell("Planning");
    this.layouts.follow(settings);
    this.asker.ask("/answer", settings, {
      progress: (text) => this.tell(text),
      fields: (specs) => form.showOwn(specs, this.settings),
      tensors: (data) => {
        results.showTensors(data, subjectOf(settings));
        if (results.isDrawn && !this.isWaiting) this.setState("judging");
      },
      answer: (answer) => this.answered(answer, settings),
      part: (part) => results.showPart(part),
      done: () => this.tell(""),
      errors: (errors) => this.failed(errors),
      lost: (text) => this.failed({ connection: text }),
    });
  }

  answered(answer, settings) {
    const { results } = this;
    this.isUnderWay = false;
    this.form.explain({});
    this.form.describe(
      this.settings,
      only(answer.in_force, (name) => !(name in settings)),
    );
    this.setState(this.isWaiting ? "busy" : "current");
    byId("trouble").hidden = true;
    results.show(answer, subjectOf(settings));
    const { verdict, totals, qualifier } = results.summary;
    byId("fit").classList.toggle("primary", verdict?.fits === false);
    this.pin.show({ ...results.summary, settings, inForce: answer.in_force });
    const [label, size] = totals.at(-1);
    const needs = `${label} ${qualifier}${formatSize(BigInt(size))}`;
    this.brief(needs, verdict && [" ", fitMark(verdict.fits)]);
    document.title = `${answer.title}: ${needs} · liverange`;
    if (this.isWaiting) this.ask();
  }

  /** A message stands beside its field, and in the answer's place with a way to that field. */
  failed(errors) {
    this.isUnderWay = false;
    if (this.isWaiting) return this.ask();
    const named = Object.entries(errors).map(([name, text]) => [
      name || this.lastEdited,
      text.replace(/^[a-z](?=[a-z]* )(?!eq |atch )/, (letter) => letter.toUpperCase()),
    ]);
    const isStart = named.some(([name]) => /^(file|config)$/.test(name) && !this.settings[name]);
    this.form.explain(isStart ? {} : Object.fromEntries(named));
    const line = ([name, text]) => {
      const field = this.form.fields.get(name);
      const drop = () => this.go(only(this.settings, (other) => other !== name));
      const way = field
        ? !isStart &&
          button(`Go to ${field.spec.label}`, () => field.control.input.focus(), { class: "link" })
        : name in this.settings && button(`Leave out ${name}`, drop, { class: "link" });
      return html("span", {}, text, " ", way);
    };
    Object.assign(fill(byId("trouble"), named.map(line)), { hidden: false });
    byId("trouble").classList.toggle("start", isStart);
    if (isStart || !this.results.subject?.startsWith(this.settings.mode))
      byId("shown").hidden = true;
    this.setState("failed");
    this.tell("");
    this.brief(isStart ? "No model yet" : markElement(false, "No answer"));
  }

  /** Figures that are not for the settings in view are marked, and cannot be pinned or saved. */
  setState(state) {
    this.isCurrent = state === "current";
    byId("result").dataset.state = byId("brief").dataset.state = state;
    byId("shown").inert = state === "failed";
    for (const action of byId("shown").querySelectorAll(":scope > .actions button")) {
      action.setAttribute("aria-disabled", !this.isCurrent);
    }
  }

  /** No progress ends the wait. */
  tell(progress) {
    const mark = (isSlow) => {
      for (const id of ["result", "brief"]) byId(id).classList.toggle("slow", isSlow);
    };
    if (progress) this.slowTimer ??= setTimeout(() => mark(true), SLOW_MS);
    else {
      clearTimeout(this.slowTimer);
      this.slowTimer = null;
      mark(false);
    }
    byId("progress").textContent = progress && `${progress}…`;
  }

  brief(...content) {
    byId("brief").hidden = false;
    byId("spoken").textContent = fill(byId("brief").firstChild, content).textContent;
  }

  offer(flags) {
    const changes = this.form.settingsOf(flags);
    const apply = () => {
      this.go({ ...this.settings, ...changes });
      byId("skip").click();
    };
    return changes && button("Apply", apply, { "aria-label": `Apply ${flags}` });
  }

  /** It takes the place of the answer's request, so any change ends it. */
  search() {
    const { settings, layouts } = this;
    const failed = (errors) => {
      layouts.failed(errors);
      this.ask();
    };
    layouts.begin(settings);
    byId("layouts").scrollIntoView({ block: "nearest" });
    this.tell("Searching");
    this.asker.ask(
      "/fit",
      { ...settings, ...layouts.typed },
      {
        progress: (text) => this.tell(text),
        layouts: (found) => {
          layouts.show(found);
          this.go(found.best ?? settings);
        },
        shrunk: (shrunk) => {
          layouts.showShrunk(shrunk);
          this.ask();
        },
        errors: failed,
        lost: (text) => failed({ connection: text }),
      },
    );
  }

  async take(file) {
    const isConfig = /\.json$/i.test(file.name);
    const mode = isConfig ? this.settings.mode.replace("analyze", "train") : "analyze";
    const settings = only(this.settingsFor(mode), (name) => !OF_A_MODEL.test(name));
    const largest = this.setup[isConfig ? "largest_config" : "largest_file"];
    if (file.size > largest) {
      const text = `${file.name} is larger than ${formatSize(BigInt(largest))}. Name it when you start \`liverange ui\`.`;
      return this.failed({ [isConfig ? "model" : "file"]: text });
    }
    if (isConfig)
      return this.go({ ...settings, model: this.setup.pasted, config: await textOf(file) });
    const serial = this.asker.drop();
    this.layouts.follow(this.settings);
    this.setState("busy");
    this.tell(`Reading ${file.name}`);
    try {
      const path = `/file?${new URLSearchParams({ name: file.name })}`;
      for await (const message of messagesOf(await post(path, "application/octet-stream", file))) {
        if (serial !== this.asker.serial) return;
        if (message.errors) this.failed({ file: message.errors[""] });
        else this.go({ ...settings, file: message.file });
      }
    } catch {
      this.failed({ connection: GONE });
    }
  }

  save() {
    const name = `${this.results.answer.title}-${this.settings.mode}`.replace(/[^\w.-]+/g, "-");
    const download = (page) => {
      const href = URL.createObjectURL(new Blob([page], { type: "text/html" }));
      html("a", { href, download: `${name}.html` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    };
    this.tell("Making the page");
    this.saver.ask("/page", this.settings, {
      progress: (text) => this.tell(text),
      page: download,
      done: () => this.tell(""),
      errors: (errors) => this.failed(errors),
      lost: (text) => this.failed({ connection: text }),
    });
  }
}

new Calculator(JSON.parse(byId("setup").textContent));
