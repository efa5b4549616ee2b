// The answer's side of the page, drawn by the report's own views.

const byId = (id) => document.getElementById(id);

/** Views that read each new answer by themselves, and so keep their zoom and what is open. */
const LASTING_VIEWS = ["timeline", "treemap", "tensors"];

/** The server's templates have escaped every name in it. */
function parsed(markup) {
  return [...new DOMParser().parseFromString(markup, "text/html").body.childNodes];
}

class Results {
  /** `offer` may give a button that applies the flags in a row of alternatives. */
  constructor(offer) {
    this.offer = offer;
    this.model = new Model();
    this.slots = [];
    this.drawAnswer = views.answer(document.querySelector("[data-view=answer]"), this.model);
    this.model.follow(byId("result"));
  }

  /**
   * The tensors come before their verdict. Beside an earlier answer of the same `subject` they are
   * drawn at once, and the rest of it stays, marked as old.
   */
  showTensors(data, subject) {
    this.tensors = data;
    this.isDrawn = subject === this.subject && !byId("shown").hidden;
    if (!this.isDrawn) return;
    this.model.load({ ...this.model.data, ...data });
    for (const slot of this.slots) if (!slot.lasts) this.refilled(slot, { html: null });
    this.model.redraws = [this.drawAnswer, ...this.slots.flatMap((slot) => slot.redraws)];
    this.model.redraw();
  }

  show(answer, subject) {
    const earlier = subject === this.subject ? this.slots : [];
    Object.assign(this, { answer, subject });
    if (this.isDrawn) this.model.extend(answer.data);
    else this.model.load({ ...this.tensors, ...answer.data });
    byId("shown").hidden = false;
    fill(byId("title"), answer.title, html("span", { class: "subtitle" }, answer.subtitle));
    fill(byId("assumptions"), parsed(answer.assumptions));
    fill(byId("command"), commandElement(answer.command));
    this.slots = answer.parts.map((part) => {
      const slot = earlier.find(({ title }) => title === part.title);
      return this.refilled(slot ?? { title: part.title, element: html("div") }, part);
    });
    this.arrange();
    const redrawsOf = (slots) => [this.drawAnswer, ...slots.flatMap((slot) => slot.redraws)];
    this.model.redraws = redrawsOf(this.slots);
    const isDue = (slot) => !(this.isDrawn && slot.lasts && earlier.includes(slot));
    for (const redraw of redrawsOf(this.slots.filter(isDue))) redraw();
  }

  /** Until a slow part comes, its last figures stay in place, marked as old. */
  refilled(slot, { title, view, html: markup }) {
    const { element } = slot;
    element.setAttribute("aria-busy", markup === null);
    if (markup === null) {
      slot.redraws = [];
      if (!element.firstChild)
        fill(element, html("section", { class: "part" }, html("h2", {}, title)));
    } else if (!slot.lasts) {
      slot.lasts = LASTING_VIEWS.includes(view);
      fill(element, parsed(markup));
      const roots = [...element.querySelectorAll("[data-view]")];
      slot.redraws = roots.map((root) => views[root.dataset.view](root, this.model));
      this.addOffers(element);
    }
    return slot;
  }

  addOffers(element) {
    for (const flags of element.querySelectorAll("td .flags")) {
      const offer = this.offer(flags.textContent);
      if (offer) flags.closest("tr").append(html("td", {}, offer));
    }
  }

  /** An element that stays is not moved, so that it keeps the focus. */
  arrange() {
    const parent = byId("parts");
    const elements = this.slots.map((slot) => slot.element);
    for (const child of [...parent.children]) if (!elements.includes(child)) child.remove();
    elements.forEach((element, index) => {
      const present = parent.children[index] ?? null;
      if (present !== element) parent.insertBefore(element, present);
    });
  }

  showPart({ index, html: markup, data }) {
    this.model.extend(data);
    const slot = this.refilled(this.slots[index], { html: markup });
    this.model.redraws.push(...slot.redraws);
    for (const redraw of slot.redraws) redraw();
  }

  /** What a pinned result keeps, as plain data. */
  get summary() {
    const { fullest, qualifier, startAnswer: answer } = this.model;
    const host = answer.figures.find(({ key }) => key === "host_bytes");
    const part = ({ category, bytes }) => [CATEGORIES[category].label, String(bytes)];
    return {
      host: host ? [["On the host", host.bytes]] : [],
      parts: fullest.partsAt(fullest.peakStep).map(part),
      totals: [["Peak", String(this.model.peak)], ...answer.bars.map((r) => [r.label, r.bytes])],
      verdict: verdictOf(this.model),
      qualifier,
    };
  }
}
