// What the views share: the sliders' values, the runs at those values, and the stage on show.

class Model {
  redraws = [];
  chosenStage = null;

  /** The calculator loads each new answer. A saved page has one. */
  load(data) {
    this.data = data;
    if (!data.runs) return;
    this.runs = data.runs.map((run) => new Run(run));
    this.orders = data.orders?.distinct.map((order) => new Order(order, this.runs[0].stepCount));
    if (this.chosenStage >= this.runs.length) this.chosenStage = null;
    this.budget = data.budget && BigInt(data.budget.bytes);
    this.qualifier = data.qualifier;
    this.start = data.sizes.sliders.map((slider) => BigInt(slider.start));
    this.evaluate(this.start);
  }

  /** More of the same answer. Its sizes have the same expressions, and others after them. */
  extend(data) {
    Object.assign(this.data, data);
    this.binding.sizes = this.data.sizes;
  }

  bind(values) {
    this.evaluate(values);
    this.redraw();
  }

  /** Values that the model forbids have no figures. */
  evaluate(values) {
    this.binding = new Binding(this.data.sizes, values);
    this.violation = this.binding.violation;
    this.moved = values.some((value, index) => value !== this.start[index]);
    const usages = (runs) => (this.violation ? [] : runs.map((r) => new Usage(r, this.binding)));
    this.usages = usages(this.runs);
    this.orderUsages = usages(this.orders ?? []);
    this.fullestStage = indexOfLargest(this.usages.map((usage) => usage.peak));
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

  /** Charts are drawn for a width and a colour scheme. */
  follow(element) {
    let drawnWidth = element.clientWidth;
    new ResizeObserver(() => {
      if (element.clientWidth === drawnWidth) return;
      drawnWidth = element.clientWidth;
      requestAnimationFrame(() => this.redraw());
    }).observe(element);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
  }

  /** What Python answered for these very values, if it planned them. */
  get answer() {
    const found = this.data.answers[this.binding.values.join()];
    return found?.has_figures && !this.violation ? found : null;
  }

  get startAnswer() {
    return this.data.answers[this.start.join()];
  }

  /** The charts are of one training step, and the job may peak in its evaluation. */
  get peak() {
    return BigInt(this.answer?.evaluation_peak ?? this.fullest.peak);
  }

  /** The figure that decides the verdict. TFLite Micro calls it the arena. */
  get required() {
    const row = this.answer?.bars.find(({ key }) => key === "required_bytes");
    return row && { label: row.label, bytes: BigInt(row.bytes) };
  }

  /** Of a comparison's rows, the one with the lowest peak here. The one on show wins a tie. */
  get bestOrder() {
    const { rows, shown } = this.data.orders;
    const peak = (row) => this.orderUsages[row.order].peak;
    return rows.reduce((best, row) => (peak(row) < peak(best) ? row : best), rows[shown]);
  }

  /** What the headline is about. */
  get fullest() {
    return this.orders ? this.orderUsages[this.bestOrder.order] : this.usages[this.fullestStage];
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
}
