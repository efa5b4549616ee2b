// What every page does: a button copies the text beside it, and a size tells its exact bytes.

/** A command, which wraps only between its flags. */
function flagSpans(command) {
  const flags = command.split(/ (?=--)/);
  return flags.map((flag, index) => [index > 0 && " ", html("span", { class: "word" }, flag)]);
}

/** A sentence, in which no line breaks at the dashes of a flag or before a unit. */
function prose(text) {
  const pieces = text.split(/((?<!\S)--[a-z][a-z-]*|\(?\d[\d,.]* [KMGTPE]iB[).,:]*)/);
  return pieces.map((piece, index) => (index % 2 ? html("span", { class: "word" }, piece) : piece));
}

function commandElement(command) {
  const copy = { type: "button", class: "copy", "aria-label": "Copy the command" };
  const parts = [html("code", {}, flagSpans(command)), html("button", copy, "Copy")];
  return html("div", { class: "command-line" }, parts);
}

/** Where the clipboard is closed to the page, as in a notebook's frame, the text is selected. */
async function copyBeside(pressed) {
  const source = pressed.parentElement.querySelector("pre, code");
  getSelection().selectAllChildren(source);
  try {
    await navigator.clipboard.writeText(source.textContent);
    pressed.textContent = "Copied";
  } catch {
    pressed.textContent = "Selected";
  }
  setTimeout(() => (pressed.textContent = "Copy"), 1500);
}

/** A finger cannot hover, so a tap shows what a pointer finds in the title. */
function showExactBytes(size) {
  const label = document.body.appendChild(html("p", { id: "exact", role: "status" }, size.title));
  const { left, bottom } = size.getBoundingClientRect();
  const rightmost = document.documentElement.clientWidth - label.offsetWidth - 4;
  label.style.left = `${scrollX + clamp(left, 4, rightmost)}px`;
  label.style.top = `${scrollY + bottom + 4}px`;
}

const hideExactBytes = () => document.getElementById("exact")?.remove();
for (const kind of ["input", "keydown"]) addEventListener(kind, hideExactBytes);

addEventListener("click", ({ target }) => {
  hideExactBytes();
  if (target.matches(".copy")) copyBeside(target);
  const size = target.closest("data[title]");
  if (size && !target.closest("button, [role=button]")) showExactBytes(size);
});
