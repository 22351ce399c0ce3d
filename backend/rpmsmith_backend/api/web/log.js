// The log pane. The daemon decodes the escape sequences, and a build's text only ever becomes a text node.

const MAX_LENGTH = 512 * 1024;
const MAX_IDLE_COUNT = 3; // updates without new output
const REQUEST_TIMEOUT_MS = 60_000; // a large compressed log is read from its start

function createBlock(spans) {
  const block = document.createElement("span");
  for (const [textContent, className] of spans) {
    block.append(className ? Object.assign(document.createElement("span"), { textContent, className }) : textContent);
  }
  return block;
}

export class LogPane {
  #element;
  #source;
  #offset = 0;
  #style = "";
  #hasEnded = false;
  #size = 0;
  #idleCount = 0;
  #lastLine = createBlock([]);

  constructor(element) {
    this.#element = element;
    this.#source = element.dataset.source;
    this.#clear(0);
  }

  isShownIn(element) {
    return element === this.#element && element.dataset.source === this.#source;
  }

  async update() {
    // Each refresh of the page brings the log's size, so an idle log needs no requests of its own.
    const isIdle = this.#idleCount >= MAX_IDLE_COUNT && this.#size === Number(this.#element.dataset.size);
    if (this.#hasEnded || isIdle) return;
    const url = `${this.#source}&${new URLSearchParams({ offset: this.#offset, style: this.#style })}`;
    const update = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) })
      .then((response) => response.ok && response.json())
      .catch(() => null); // page.js shows that the daemon is unreachable
    if (!update) return;
    [this.#size, this.#idleCount] = [update.size, update.size === this.#size ? this.#idleCount + 1 : 0];
    const log = this.#element;
    const hasSelection = !getSelection().isCollapsed && log.contains(getSelection().anchorNode);
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
    if (update.start !== this.#offset) this.#clear(update.start);
    const lastLine = createBlock(update.last_line);
    if (update.lines.length || !lastLine.isEqualNode(this.#lastLine)) {
      this.#lastLine.remove();
      if (update.lines.length) log.append(createBlock(update.lines));
      if (update.last_line.length) log.append(lastLine);
      this.#lastLine = lastLine;
      for (let length = log.textContent.length; length > MAX_LENGTH && log.children.length > 2; ) {
        length -= log.firstChild.textContent.length;
        log.firstChild.remove();
        document.body.classList.add("log-is-cut");
      }
      if (isAtEnd && !hasSelection) log.scrollTop = log.scrollHeight;
    }
    [this.#offset, this.#style, this.#hasEnded] = [update.offset, update.style, update.has_ended];
  }

  #clear(start) {
    this.#element.replaceChildren();
    this.#lastLine = createBlock([]);
    document.body.classList.toggle("log-is-cut", start > 0);
  }
}
