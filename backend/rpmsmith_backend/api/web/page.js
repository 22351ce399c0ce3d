// Keeps the page current, by polling.

import { LogPane } from "./log.js";
import { patchElement } from "./patch.js";

const REQUEST_TIMEOUT_MS = 5000;
const LOG_INTERVAL_MS = 1000;

const main = document.querySelector("main");
const staleNotice = document.querySelector("#stale");
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function waitUntilVisible() {
  while (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

async function updatePage(page) {
  while (main.querySelector("a:active, button:active, summary:active")) await sleep(100); // or it moves from under the pointer
  const focused = document.activeElement;
  patchElement(main, page.querySelector("main"));
  document.title = page.title;
  if (focused.href && focused !== document.activeElement) {
    // Its row has moved, perhaps to another table.
    const isSameLink = (link) => link.href === focused.href && link.text === focused.text;
    [...main.querySelectorAll("a")].find(isSameLink)?.focus({ preventScroll: true });
  }
}

async function refreshPage() {
  let updatedAt = new Date();
  while (main.dataset.refresh) {
    await sleep(1000 * main.dataset.refresh);
    await waitUntilVisible();
    let cause = "the daemon does not respond";
    try {
      const response = await fetch(location.href, {
        headers: { Accept: "text/html" },
        cache: "no-store",
        signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
      });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (response.status < 500 && page.querySelector("main[data-refresh]")) {
        await updatePage(page);
        updatedAt = new Date();
        staleNotice.hidden = true;
        continue;
      }
      cause = page.querySelector("#error")?.textContent ?? cause;
    } catch (error) {
      if (!(error instanceof TypeError || error instanceof DOMException)) throw error;
    }
    staleNotice.textContent = `This page is stale: ${cause}. It was last updated at ${updatedAt.toLocaleTimeString()}.`;
    staleNotice.hidden = Boolean(main.querySelector("#error"));
  }
}

async function followLog() {
  let pane = null;
  for (;;) {
    await waitUntilVisible();
    const element = document.querySelector("#log");
    if (element && !pane?.isShownIn(element)) pane = new LogPane(element); // another chroot may have failed
    if (element) await pane.update();
    await sleep(LOG_INTERVAL_MS);
  }
}

document.addEventListener("click", ({ target }) => {
  if (!target.dataset?.copy) return;
  const command = document.getElementById(target.dataset.copy);
  getSelection().selectAllChildren(command);
  document.execCommand("copy"); // navigator.clipboard needs HTTPS
});

refreshPage();
followLog();
