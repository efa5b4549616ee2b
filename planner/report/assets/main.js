// Unpacks the page's data and starts its views.

async function unpack(base64) {
  const packed = atob(base64);
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

const embedded = document.getElementById("data").textContent;
const model = new Model();
model.load(embedded.startsWith("{") ? JSON.parse(embedded) : await unpack(embedded));
for (const root of document.querySelectorAll("[data-view]")) {
  model.redraws.push(views[root.dataset.view](root, model));
}
model.redraw();
document.getElementById("unscripted").remove();
model.follow(document.body);
// A page that the browser kept may come back with a value that was typed and never entered.
addEventListener("pageshow", ({ persisted }) => persisted && model.redraw());
