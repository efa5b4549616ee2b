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

  /**
   * Whether a peak fits, or null where only planning again can tell: the page cannot replay an
   * allocator, and a lower bound settles nothing.
   */
  fitsPeak(peak, limit = this.budget - this.overhead) {
    if (peak > limit) return false;
    const isOpen = this.data.accuracy === "lower_bound" || !this.data.process.vouches;
    return isOpen || this.isReplayed ? null : true;
  }

  get isReplayed() {
    return this.data.process.judged && this.data.process.replayed;
  }

  get overhead() {
    return this.data.process.judged ? BigInt(this.data.process.overhead) : 0n;
  }

  /** As `Plan.fits`, with the words for it. Null if there is nothing to fit in. */
  get verdict() {
    if (this.budget === null) return null;
    if (this.data.pool) return this.poolVerdict();
    return this.moved ? this.movedVerdict() : this.data.verdict;
  }

  movedVerdict() {
    const fits = this.fitsPeak(this.fullest.peak);
    const room = this.budget - this.overhead - this.fullest.peak;
    const where = this.data.budget.text;
    const over = `${this.isReplayed ? "at least " : this.qualifier}${formatSize(-room)} over`;
    if (fits === false && this.data.revisable) {
      const text = `As it was planned, this is ${over} ${where}. Planning again may fit.`;
      return { fits: null, text };
    }
    let text = `Does not fit in ${where}: ${over}.`;
    if (fits) text = `Fits in ${where}, with ${formatSize(room)} to spare.`;
    else if (fits === null && this.data.accuracy === "lower_bound") {
      text = `Whether it fits in ${where} is not known, since the peak is not.`;
    } else if (fits === null) {
      const leave = `The tensors leave ${formatSize(room)} of ${where}.`;
      text = `${leave} Plan at these values to see whether the job runs.`;
    } else if (this.data.accuracy === "upper_bound") {
      text = `May not fit in ${where}: the worst case is ${formatSize(-room)} over.`;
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
