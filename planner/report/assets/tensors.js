// The tensor table.

views.tensors = (root, model) => {
  let run;
  let bytes;
  const type = (row) => run.typeOf(row);
  const name = (row) => run.tensors.name[row];
  const module = (row) => run.modules[run.tensors.module[row]];
  const role = (row) => run.tensors.roles[run.tensors.role[row]];
  const shape = (row) => shapeText(type(row), model.binding);
  const size = (row) => bytes[run.tensors.type[row]];
  const sizeCell = (row) =>
    size(row) < 0n ? "not known" : sizeElement(size(row), type(row).exact ? "" : model.qualifier);
  const text = (label, key) => ({ label, key, cell: key, plain: true });
  const code = (label, key) => ({ label, key, cell: (row) => nameElement(key(row)) });
  const step = (label, key) => ({ label, key, cell: (row) => grouped(key(row)), number: true });
  const columns = [
    code("Name", name),
    { label: "Size", key: size, cell: sizeCell, number: true, largestFirst: true },
    text("Role", role),
    text("Type", (row) => type(row).dtype),
    { label: "Shape", cell: shape, plain: true },
    step("From", (row) => run.tensors.first[row]),
    step("To", (row) => run.tensors.last[row]),
    code("Module", module),
  ];

  const roles = [...new Set(model.runs.flatMap((each) => each.tensors.roles))];
  const options = roles.map((value) => html("option", { value }, value));
  const select = html(
    "select",
    { "aria-label": "Role", onchange: () => table.restart() },
    html("option", { value: "" }, "Every role"),
    options,
  );
  const stage = html("span", { class: "note" });
  const table = new PagedTable(root, {
    noun: "tensor",
    columns,
    sortBy: 1,
    searchText: (row) => `${name(row)} ${module(row)} ${role(row)} ${type(row).dtype}`,
    controls: [select, stage],
  });
  return () => {
    ({ run } = model.shown);
    bytes = run.tensors.types.map((kind) =>
      kind.bytes === null ? -1n : model.binding.at(kind.bytes),
    );
    stage.textContent = model.onStage;
    table.show(run.tensors.name.length, (row) => !select.value || role(row) === select.value);
  };
};
