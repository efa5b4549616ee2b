// The tensor table.

views.tensors = (root, model) => {
  let run;
  let bytes;
  // After the tensors come the buffers that have none, such as scratch. Only a filter shows them.
  let unlisted;
  const isListed = (row) => row < run.tensors.name.length;
  const buffer = (row) => run.tensors.buffer[row] ?? unlisted[row - run.tensors.name.length];
  const column = (key) => (row) => run.tensors[key][row] ?? run.buffers[key][buffer(row)];
  const type = (row) => (isListed(row) ? run.typeOf(row) : { dtype: "", shape: null, exact: true });
  const name = (row) => run.tensors.name[row] ?? run.buffers.names[buffer(row)];
  const module = (row) => run.modules[column("module")(row)];
  const role = (row) => run.tensors.roles[run.tensors.role[row]] ?? run.category(buffer(row));
  const shape = (row) => (isListed(row) ? shapeText(type(row), model.binding) : "");
  const size = (row) => bytes[run.tensors.type[row]] ?? model.shown.bytesOf(buffer(row));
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
    step("From", column("first")),
    step("To", column("last")),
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
    searchText: (row) => run.searchText(buffer(row), isListed(row) ? row : undefined),
    onFilter: (rows) => model.onFilter?.(rows && new Set(rows.map(buffer))),
    controls: [select, stage],
  });
  return () => {
    ({ run } = model.shown);
    bytes = run.tensors.types.map((kind) =>
      kind.bytes === null ? -1n : model.binding.at(kind.bytes),
    );
    stage.textContent = model.onStage;
    unlisted = Object.keys(run.buffers.names).map(Number);
    const allows = (row) =>
      (isListed(row) || table.search.value.trim()) && (!select.value || role(row) === select.value);
    table.show(run.tensors.name.length + unlisted.length, allows);
  };
};
