// Symbolic sizes at the sliders' values, in exact integers. sizes.py describes the expressions.

/** As Python divides: BigInt's own division rounds towards zero. */
function floorDivide(a, b) {
  const quotient = a / b;
  return a % b !== 0n && a < 0n !== b < 0n ? quotient - 1n : quotient;
}

const OPERATIONS = {
  "//": ([a, b]) => floorDivide(a, b),
  "%": ([a, b]) => a - b * floorDivide(a, b),
  min: (operands) => operands.reduce(smaller),
  max: (operands) => operands.reduce(larger),
};

/** How far from a slider's value an allowed one is looked for. */
const NEARBY = 1024n;

class Binding {
  constructor(sizes, values) {
    this.sizes = sizes;
    this.values = values;
    this.known = [];
  }

  /** The value of the expression with this index. */
  at = (index) => (this.known[index] ??= this.evaluate(this.sizes.expressions[index]));

  evaluate([kind, ...operands]) {
    if (kind === "number") return BigInt(operands[0]);
    if (kind === "slider") return this.values[operands[0]];
    if (kind !== "sum") return OPERATIONS[kind](operands.map(this.at));
    const term = ([count, ...factors]) => factors.reduce((p, f) => p * this.at(f), BigInt(count));
    return sumOf(operands.map(term));
  }

  with(slider, value) {
    return new Binding(this.sizes, this.values.with(slider, value));
  }

  breaks(rule) {
    try {
      return rule.zeros.every((zero) => this.at(zero) !== 0n);
    } catch (error) {
      if (error instanceof RangeError) return true; // A tie divides by zero here.
      throw error;
    }
  }

  /** The first rule that forbids these values. */
  get violation() {
    return this.sizes.rules.find((rule) => !rule.advice && this.breaks(rule));
  }

  get advice() {
    return this.sizes.rules.filter((rule) => rule.advice && this.breaks(rule));
  }

  /** The nearest value of one slider at which the model allows the rest, if one is found. */
  nearestAllowed(slider) {
    const { violation } = this;
    const now = this.values[slider];
    const low = BigInt(this.sizes.sliders[slider].low);
    const isAllowed = (value) => {
      const other = this.with(slider, value);
      return value >= low && !other.breaks(violation) && !other.violation;
    };
    const near = (centre) => {
      for (let gap = 0n; gap < NEARBY; gap++) {
        const found = [centre + gap, centre - gap].find(isAllowed);
        if (found !== undefined) return [found];
      }
      return [];
    };
    const distance = (value) => larger(value - now, now - value);
    const centres = [now, ...violation.zeros.map((zero) => this.rootIfLinear(zero, slider))];
    return centres.flatMap(near).sort((a, b) => compare(distance(a), distance(b)))[0] ?? null;
  }

  rootIfLinear(zero, slider) {
    const now = this.values[slider];
    try {
      const rise = this.with(slider, now + NEARBY).at(zero) - this.at(zero);
      return now - (this.at(zero) * NEARBY) / rise;
    } catch (error) {
      if (error instanceof RangeError) return now; // This slider does not move it.
      throw error;
    }
  }
}
