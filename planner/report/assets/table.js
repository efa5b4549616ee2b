// Tables. A column is `{ label, number }`; one that sorts also has `key` and `cell` of a row.

const PAGE_ROWS = 15;

function tableRow(columns, cells) {
  const kind = (column) => (column.number ? "number" : column.plain ? "plain" : null);
  const attributes = (column) => ({ class: kind(column), "data-label": column.label || null });
  return html(
    "tr",
    {},
    cells.map((cell, at) => html("td", attributes(columns[at]), cell)),
  );
}

function headCell(column, content = column.label) {
  if (!column.label) return html("td");
  return html("th", { scope: "col", class: column.number ? "number" : null }, content);
}

function scrolling(label, table) {
  return html("div", { class: "scroller", tabindex: 0, role: "group", "aria-label": label }, table);
}

function plainTable(label, columns, rows) {
  const head = html(
    "thead",
    {},
    html(
      "tr",
      {},
      columns.map((column) => headCell(column)),
    ),
  );
  const body = html(
    "tbody",
    {},
    rows.map((cells) => tableRow(columns, cells)),
  );
  return scrolling(
    label,
    html("table", { class: columns.length > 3 ? "stacks" : null }, head, body),
  );
}

/** Sorts and filters rows by their indices, and shows a page of them, however many there are. */
class PagedTable {
  constructor(root, { noun, columns, sortBy, searchText, onFilter, controls = [] }) {
    Object.assign(this, { noun, columns, sortBy, searchText, onFilter, descending: true, page: 0 });
    const filter = { type: "search", placeholder: "Filter", "aria-label": `Filter the ${noun}s` };
    this.search = html("input", { ...filter, oninput: () => this.restart() });
    this.heads = columns.map((column, index) =>
      headCell(column, column.key ? button(column.label, () => this.sort(index)) : column.label),
    );
    this.body = html("tbody");
    this.status = html("span", { class: "note", role: "status" });
    this.turners = [button("Previous", () => this.turn(-1)), button("Next", () => this.turn(1))];
    const head = html("thead", {}, html("tr", {}, this.heads));
    const turners = html("div", { class: "joined end" }, this.turners);
    root.append(
      html("div", { class: "toolbar" }, this.search, controls),
      scrolling(`The ${noun}s`, html("table", { class: "wide stacks sorts" }, head, this.body)),
      html("div", { class: "toolbar pager" }, this.status, turners),
    );
  }

  get words() {
    return this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
  }

  /** `allows` is a filter of the caller's own. */
  show(count, allows = () => true) {
    Object.assign(this, { count, allows });
    const { words } = this;
    const matches = (row) => {
      const text = this.searchText(row).toLowerCase();
      return words.every((word) => text.includes(word));
    };
    const keys = indices(count).map(this.columns[this.sortBy].key);
    const sign = this.descending ? -1 : 1;
    this.rows = indices(count).filter((row) => allows(row) && (!words.length || matches(row)));
    this.rows.sort((a, b) => sign * compare(keys[a], keys[b]));
    for (const head of this.heads) head.removeAttribute("aria-sort");
    this.heads[this.sortBy].setAttribute("aria-sort", sign < 0 ? "descending" : "ascending");
    this.turn(0);
    this.onFilter(words.length ? this.rows : null);
  }

  restart() {
    this.page = 0;
    this.show(this.count, this.allows);
  }

  sort(column) {
    const first = Boolean(this.columns[column].largestFirst);
    this.descending = column === this.sortBy ? !this.descending : first;
    this.sortBy = column;
    this.restart();
  }

  turn(pages) {
    const last = Math.max(Math.ceil(this.rows.length / PAGE_ROWS) - 1, 0);
    this.page = clamp(this.page + pages, 0, last);
    const from = this.page * PAGE_ROWS;
    const shown = this.rows.slice(from, from + PAGE_ROWS);
    const cells = (row) => this.columns.map((column) => column.cell(row));
    fill(
      this.body,
      shown.map((row) => tableRow(this.columns, cells(row))),
    );
    const range = `${grouped(from + 1)} to ${grouped(from + shown.length)}`;
    const all = plural(this.rows.length, this.noun);
    this.status.textContent = shown.length ? `${range} of ${all}` : `No ${this.noun} matches.`;
    this.turners[0].setAttribute("aria-disabled", this.page === 0);
    this.turners[1].setAttribute("aria-disabled", this.page === last);
  }
}
