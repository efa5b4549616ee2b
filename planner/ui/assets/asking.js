// Requests to the planner. Each is answered by a series of messages, one on each line.

const GONE = "The calculator does not answer. Start `liverange ui` again, and change any field.";

async function* messagesOf(response) {
  if (!response.ok) return yield { errors: { "": await response.text() } };
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function post(path, type, body, signal) {
  return fetch(path, { method: "POST", headers: { "Content-Type": type }, body, signal });
}

/** Only its latest request is heard, however late an earlier one is answered. */
class Asker {
  name = String(Math.random());
  serial = 0;

  /** `hear` has a function for each kind of message, and `lost` for an answer that breaks off. */
  async ask(path, settings, hear) {
    const serial = this.drop();
    this.aborter = new AbortController();
    const body = JSON.stringify({ asker: this.name, serial, settings });
    let isWhole = false;
    try {
      const response = await post(path, "application/json", body, this.aborter.signal);
      for await (const message of messagesOf(response)) {
        if (serial !== this.serial) return;
        const [[kind, content]] = Object.entries(message);
        isWhole = kind === "done" || kind === "errors";
        try {
          hear[kind]?.(content);
        } catch (error) {
          reportError(error); // It is a fault of this page, and no lost connection.
        }
      }
    } catch {
      isWhole = false;
    }
    if (!isWhole && serial === this.serial) hear.lost(GONE);
  }

  drop() {
    this.aborter?.abort();
    return ++this.serial;
  }
}
