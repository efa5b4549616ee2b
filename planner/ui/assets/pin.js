// A pinned result beside the present one. It lasts as long as the tab, so also over a reload.

class Pin {
  /** `restore` takes the pinned settings. */
  constructor(root, restore) {
    Object.assign(this, { root, restore });
    this.pinned = JSON.parse(sessionStorage.getItem("pinned"));
  }

  /** A result is a summary with its `settings`. Null takes the pin out. */
  set(result) {
    this.pinned = result;
    sessionStorage.setItem("pinned", JSON.stringify(result));
    this.show(this.present);
  }

  show(present) {
    const { root, pinned } = this;
    this.present = present;
    root.hidden = !pinned;
    if (!pinned) return;
    const columns = ["What", "Pinned", "Now", "Change"].map((label, at) => ({
      label,
      number: at > 0,
    }));
    const changes = this.settingRows();
    const verdicts = [pinned, present].map(({ verdict }) =>
      verdict ? fitMark(verdict.fits) : "–",
    );
    const rows = [
      ...changes,
      ...["parts", "totals", "host"].flatMap((kind) => this.sizeRows(kind)),
      ["Verdict", ...verdicts, ""],
    ];
    const unpin = () => {
      this.set(null);
      byId("pin").focus();
    };
    const back = () => {
      this.restore(pinned.settings);
      byId("pin").focus();
    };
    fill(
      root,
      html("h2", {}, "Beside the pinned result"),
      changes.length
        ? plainTable("Pinned and now", columns, rows)
        : html("p", { class: "lead" }, "This result is pinned. Change a setting to compare."),
      html(
        "div",
        { class: "actions" },
        changes.length && button("Go back to the pinned settings", back),
        button("Unpin", unpin),
      ),
    );
  }

  /** Values are compared as they were read, so typing a default or another spelling is no change. */
  settingRows() {
    const both = [this.pinned, this.present];
    const names = [...new Set(both.flatMap(({ settings }) => Object.keys(settings)))];
    const values = (name) => both.map((own) => own.inForce?.[name] ?? own.settings[name] ?? "");
    const text = (name, value) => (name === "config" && value ? "a text" : value || "none");
    return names
      .filter((name) => new Set(values(name)).size > 1)
      .map((name) => [html("code", {}, name), ...values(name).map((v) => text(name, v)), ""]);
  }

  /** A part that one result lacks is empty there. A total that it lacks is not known. */
  sizeRows(kind) {
    const results = [this.pinned, this.present];
    const both = results.map((result) => new Map(result[kind]));
    return [...new Set(both.flatMap((sizes) => [...sizes.keys()]))].map((label) => {
      const isKnown = both.map((sizes) => sizes.has(label) || kind !== "totals");
      const [before, now] = both.map((sizes) => BigInt(sizes.get(label) ?? 0));
      const cells = [before, now].map((size, at) =>
        isKnown[at] ? sizeElement(size, results[at].qualifier) : "–",
      );
      const name = kind === "totals" ? html("b", {}, label) : label;
      return [name, ...cells, isKnown.every(Boolean) ? changeCell(before, now) : ""];
    });
  }
}

function changeCell(before, now) {
  if (before === now) return "none";
  const [sign, share] = [now > before ? "+" : "", shareText(now - before, before)];
  return [sign, sizeElement(now - before), share && ` (${sign}${share})`];
}
