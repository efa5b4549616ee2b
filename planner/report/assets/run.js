// The lifetimes of one run, and the bytes that they come to at a binding. runs.py has the layout.

/** From the bottom of a stack to its top. `fill` names a pattern and a colour. */
const CATEGORIES = {
  weights: { label: "weights", fill: "weights" },
  parameters: { label: "parameters", fill: "weights" },
  optimizer: { label: "optimizer state", fill: "optimizer" },
  gradients: { label: "gradients", fill: "gradients" },
  kv_cache: { label: "KV cache", fill: "cache" },
  state: { label: "variables", fill: "cache" },
  inputs: { label: "inputs", fill: "inputs" },
  intermediates: { label: "intermediates", fill: "activations" },
  activations: { label: "activations", fill: "activations" },
  outputs: { label: "outputs", fill: "outputs" },
  scratch: { label: "scratch", fill: "scratch" },
  temporaries: { label: "temporaries", fill: "scratch" },
};

/** Columns of things that live from step `first` to step `last`, both included. */
function withLifetimes(columns) {
  const first = runningSums(columns.first);
  return { ...columns, first, last: first.map((step, index) => step + columns.length[index]) };
}

/** The bytes alive at each step, of the spans that count. */
function timelineOf(spans, steps, binding, counts = () => true) {
  const bytes = new Array(steps + 1).fill(0n);
  spans.size.forEach((size, index) => {
    if (!counts(index)) return;
    bytes[spans.first[index]] += binding.at(size);
    bytes[spans.last[index] + 1] -= binding.at(size);
  });
  bytes.pop();
  for (let step = 1; step < steps; step++) bytes[step] += bytes[step - 1];
  return bytes;
}

class Run {
  constructor(data) {
    Object.assign(this, data);
    this.stepCount = Math.max(data.steps.name.length, 1);
    this.buffers = withLifetimes(data.buffers);
    this.buffers.module = runningSums(data.buffers.module);
    this.resident = new Set(runningSums(data.buffers.resident));
    this.tensors = withLifetimes(data.tensors);
    this.tensors.module = runningSums(data.tensors.module);
    this.tensors.buffer = runningSums(data.tensors.buffer);
    this.tensorsIn = this.buffers.size.map(() => []);
    this.tensors.buffer.forEach((buffer, tensor) => this.tensorsIn[buffer].push(tensor));
  }

  /** A step's operator and node. A graph may have no node at all. */
  node(step) {
    return { op: this.steps.ops[this.steps.op[step]] ?? "", name: this.steps.name[step] ?? "" };
  }

  phaseAt(step) {
    let end = 0;
    return this.steps.phases.find(([, count]) => step < (end += count))?.[0];
  }

  aliveAt(step) {
    const { first, last } = this.buffers;
    return indices(first.length).filter((index) => first[index] <= step && step <= last[index]);
  }

  category(buffer) {
    return this.buffers.categories[this.buffers.category[buffer]];
  }

  /** Of the tensors that share a buffer, the latest one made by this step. */
  occupant(buffer, step) {
    const tensors = this.tensorsIn[buffer];
    return tensors.findLast((tensor) => this.tensors.first[tensor] <= step) ?? tensors[0];
  }

  bufferName(buffer, step) {
    return this.buffers.names[buffer] ?? this.tensors.name[this.occupant(buffer, step)];
  }

  bufferModule(buffer) {
    return this.modules[this.buffers.module[buffer]];
  }

  /** As the list of what is alive names it: with its module, unless the name already has that. */
  static label(name, module) {
    const hasModule = [module.split(".")[0], "/"].some((start) => name.startsWith(start));
    return hasModule ? name : `${module}: ${name}`;
  }

  /** All by which a tensor, or a buffer without one, can be found: also the node that makes it. */
  searchText(buffer, tensor) {
    const isListed = tensor !== undefined;
    const name = isListed ? this.tensors.name[tensor] : this.buffers.names[buffer];
    const module = isListed ? this.modules[this.tensors.module[tensor]] : "";
    const step = isListed ? this.tensors.first[tensor] : this.buffers.first[buffer];
    const role = isListed ? this.tensors.roles[this.tensors.role[tensor]] : this.category(buffer);
    const producer = this.resident.has(buffer) || role === "input" ? {} : this.node(step);
    const words = [Run.label(name, this.bufferModule(buffer)), module, producer.op, producer.name];
    return [...words, role, isListed && this.typeOf(tensor).dtype].filter(Boolean).join(" ");
  }

  typeOf(tensor) {
    return this.tensors.types[this.tensors.type[tensor]];
  }
}

/** Another order of a comparison. It has only what a timeline needs. */
class Order {
  constructor(data, stepCount) {
    this.buffers = withLifetimes(data);
    this.positions = runningSums(data.steps);
    this.stepCount = stepCount;
  }
}

function shapeText({ shape }, binding) {
  if (shape === null) return "[...]";
  return `[${shape.map((size) => (size === null ? "?" : binding.at(size))).join(", ")}]`;
}

class Usage {
  constructor(run, binding) {
    this.run = run;
    this.binding = binding;
    this.total = timelineOf(run.buffers, run.stepCount, binding);
    this.peakStep = indexOfLargest(this.total);
    this.peak = this.total[this.peakStep];
  }

  /** A timeline for each category. */
  get layers() {
    const { buffers, stepCount } = this.run;
    return (this.knownLayers ??= Object.keys(CATEGORIES)
      .filter((category) => buffers.categories.includes(category))
      .map((category) => {
        const index = buffers.categories.indexOf(category);
        const counts = (buffer) => buffers.category[buffer] === index;
        return { category, bytes: timelineOf(buffers, stepCount, this.binding, counts) };
      }));
  }

  timeline(categories) {
    const total = new Array(this.run.stepCount).fill(0n);
    for (const { category, bytes } of this.layers) {
      if (categories.includes(category)) bytes.forEach((size, step) => (total[step] += size));
    }
    return total;
  }

  /** Every category that the timeline draws, also if it takes no memory at this step. */
  bandsAt(step) {
    this.drawnLayers ??= this.layers.filter(({ bytes }) => bytes.some(Boolean));
    return this.drawnLayers.map(({ category, bytes }) => ({ category, bytes: bytes[step] }));
  }

  /** The categories that take any memory at a step. */
  partsAt(step) {
    const parts = this.layers.map(({ category, bytes }) => ({ category, bytes: bytes[step] }));
    return parts.filter((part) => part.bytes > 0n);
  }

  bytesOf(buffer) {
    return this.binding.at(this.run.buffers.size[buffer]);
  }

  /** What is alive when a forward pass ends, at the moment when that is most. */
  get saved() {
    const moments = this.run.saved.map((moment) =>
      moment.map(([name, module, size]) => ({ name, module, bytes: this.binding.at(size) })),
    );
    const totals = moments.map((moment) => sumOf(moment.map((item) => item.bytes)));
    const most = indexOfLargest(totals);
    return { items: moments[most], bytes: totals[most] };
  }
}
