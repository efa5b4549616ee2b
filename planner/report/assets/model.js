// What the views share: the sliders' values, the runs at those values, and the stage on show.

const QUALIFIERS = { exact: "", upper_bound: "at most ", lower_bound: "at least " };

class Model {
  constructor(data) {
    this.data = data;
    this.redraws = [];
    this.chosenStage = null;
    if (!data.runs) return;
    this.runs = data.runs.map((run) => new Run(run));
    this.budget = data.budget && BigInt(data.budget.bytes);
    this.qualifier = QUALIFIERS[data.accuracy];
    this.start = data.sizes.sliders.map((slider) => BigInt(slider.start));
    this.bind(this.start);
  }

  /** Values that the model forbids have no figures. */
  bind(values) {
    this.binding = new Binding(this.data.sizes, values);
    this.violation = this.binding.violation;
    this.moved = values.some((value, index) => value !== this.start[index]);
    this.usages = this.violation ? [] : this.runs.map((run) => new Usage(run, this.binding));
    this.fullestStage = indexOfLargest(this.usages.map((usage) => usage.peak));
    this.redraw();
  }

  /** With null, the views show whichever stage is fullest. */
  show(stage) {
    this.chosenStage = stage;
    this.redraw();
  }

  redraw() {
    document.body.classList.toggle("moved", Boolean(this.moved));
    document.body.classList.toggle("forbidden", Boolean(this.violation));
    for (const redraw of this.redraws) {
      if (!this.violation || redraw.evenIfForbidden) redraw();
    }
  }

  get fullest() {
    return this.usages[this.fullestStage];
  }

  get shownStage() {
    return this.chosenStage ?? this.fullestStage;
  }

  get shown() {
    return this.usages[this.shownStage];
  }

  /** For a view's caption, where there is more than one stage. */
  get onStage() {
    return this.runs.length > 1 ? ` on stage ${this.shownStage}` : "";
  }

  /** Whether a peak fits the budget, or null where a lower bound does not settle it. */
  fitsPeak(peak, budget = this.budget) {
    if (peak > budget) return false;
    return this.data.accuracy === "lower_bound" ? null : true;
  }

  /** As `Plan.fits`, with the words for it. Null if there is nothing to fit in. */
  get verdict() {
    if (this.budget === null) return null;
    return this.data.pool ? this.poolVerdict() : this.peakVerdict();
  }

  peakVerdict() {
    const fits = this.fitsPeak(this.fullest.peak);
    const room = this.budget - this.fullest.peak;
    const where = this.data.budget.text;
    if (fits === false && this.moved && this.data.revisable) {
      const over = `${this.qualifier}${formatSize(-room)} over ${where}`;
      return { fits: null, text: `As it was planned, this is ${over}. Planning again may fit.` };
    }
    let text = `Does not fit in ${where}: ${this.qualifier}${formatSize(-room)} over.`;
    if (fits) text = `Fits in ${where}, with ${formatSize(room)} to spare.`;
    else if (fits === null)
      text = `Whether it fits in ${where} is not known, since the peak is not.`;
    else if (this.data.accuracy === "upper_bound") {
      text = `May not fit in ${where}: the worst case is ${formatSize(-room)} over.`;
    }
    if (fits && room < BigInt(this.data.overhead ?? 0)) {
      text += " That leaves too little for the overhead.";
    }
    return { fits, text };
  }

  poolVerdict() {
    const stages = this.data.pool.stages.map((sizes) => sizes.map(this.binding.at));
    const fits = stages.every(([needed, pool]) => larger(needed, 1n) <= pool);
    const take = `These sequences take ${formatSize(stages[this.fullestStage][0])}`;
    return { fits, text: `${this.data.pool.text} ${take}, and ${fits ? "fit" : "do not fit"}.` };
  }
}
