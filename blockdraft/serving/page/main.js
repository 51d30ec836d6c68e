// What the buttons and keys do.

import { explain, notes } from "./advice.js";
import { complete, fetchModel } from "./api.js";
import { Controls } from "./controls.js";
import { byId, element } from "./dom.js";
import { race } from "./race.js";
import * as results from "./results.js";
import { verdict } from "./wording.js";

const controls = new Controls();
let running = null; // This is the AbortController of the race in progress.

async function describe(signal) {
  const model = await fetchModel(controls.key, signal);
  if (!controls.model) controls.offer(model);
  byId("unlock").hidden = true;
}

async function run() {
  running?.abort();
  const own = (running = new AbortController());
  const showText = runs => running === own && results.showText(runs); // A replaced race shows nothing.
  results.clear();
  report(null);
  announce("Running…");
  byId("cancel").hidden = false;
  try {
    if (!controls.model || !byId("unlock").hidden) await describe(own.signal);
    const { key, model, task } = controls, request = controls.request();
    const finished = await race(request, each => complete(each, key, own.signal), showText);
    own.signal.throwIfAborted();
    const advice = notes(finished, request, model, task);
    // The notes arrive inside a hidden section, so a screen reader is given them with the verdict.
    announce(verdict(finished), element("span", { className: "spoken" }, ` ${advice.join(" ")}`));
    results.show(finished, advice);
    byId("race").scrollIntoView({ block: "nearest" });
    byId("status").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (running !== own) return;
    announce(own.signal.aborted ? "Cancelled." : "");
    if (!own.signal.aborted) report(error);
  }
  running = null;
  if (document.activeElement === byId("cancel")) byId("run").focus();
  byId("cancel").hidden = true;
}

function announce(...parts) {
  byId("status").replaceChildren(...parts);
}

function report(error) {
  const advice = error ? explain(error, controls) : "";
  byId("problem").textContent = advice;
  byId("key").setAttribute("aria-invalid", error?.status === 401);
  if (error?.status === 401) askForKey();
  else if (error) byId("problem").scrollIntoView({ block: "nearest" });
  if (error?.status === 400) controls.openOptions(); // The advice names them.
}

function askForKey() {
  byId("unlock").hidden = false;
  byId("key").focus();
  byId("key").select();
}

byId("form").addEventListener("submit", event => {
  event.preventDefault();
  run();
});
byId("unlock").addEventListener("submit", event => {
  event.preventDefault();
  report(null);
  describe().then(() => byId("prompt").focus(), report);
});
byId("example").addEventListener("click", () => {
  controls.useExample();
  byId("form").requestSubmit();
});
byId("cancel").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", event => {
  if (event.isComposing) return; // These keys belong to the input method.
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    byId("form").requestSubmit();
  }
});

describe().catch(error => (error.status === 401 ? askForKey() : report(error)));
