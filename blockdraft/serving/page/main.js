// What the buttons and keys do.

import { causeOf, explain, notes, Problem } from "./advice.js";
import { complete, fetchModel, transcribe } from "./api.js";
import { Controls } from "./controls.js";
import { byId, element } from "./dom.js";
import { bringBack, useExample } from "./example.js";
import { race } from "./race.js";
import { isRecording, record, recording, stopRecording } from "./recording.js";
import * as results from "./results.js";
import { progress, verdict } from "./wording.js";

const controls = new Controls();
let running = null; // This is the AbortController of the race in progress.
let sent = null; // This is the form as it was for the result on show.

const form = () => JSON.stringify([controls.heading, controls.request(), byId("player").src]);

/** The server may have been restarted with another model or other defaults, so every run asks again. */
async function describe(signal) {
  const name = byId("model").value, isNewChoice = name !== controls.model?.name;
  const model = await fetchModel(name, controls.key, signal);
  if (name !== byId("model").value) return; // Another model has been chosen meanwhile.
  byId("unlock").hidden = true;
  if (JSON.stringify(model) === JSON.stringify(controls.model)) return;
  const before = !isNewChoice && String([name, controls.heading]);
  controls.offer(model, isNewChoice);
  if (!model.speech) stopRecording(); // Its button is now hidden.
  if (before && before !== String([model.name, controls.heading])) {
    throw new Problem("The server has changed, and so have the choices here. Check them, then run again.");
  }
}

async function run() {
  running?.abort();
  const own = (running = new AbortController());
  results.clear();
  report(null);
  announce("Running…");
  showRunning(true);
  try {
    const hasText = /[^\s\p{C}]/u.test(byId("prompt").value);
    if (!hasText && !controls.model?.speech) throw new Problem("Enter a text.", "prompt");
    await describe(own.signal);
    const file = controls.model.speech && (await recording(controls.model));
    controls.followInstruction();
    await showRace(file, own.signal, () => running === own);
  } catch (error) {
    if (running !== own) return;
    announce(own.signal.aborted ? "Cancelled." : "");
    if (!own.signal.aborted) report(error);
  }
  running = null;
  showRunning(false);
}

async function showRace(file, signal, isLatest) {
  const { key, model, task } = controls, request = { ...controls.request(), ...(file && { file }) };
  sent = form();
  const [title, options] = controls.heading;
  byId("heading").replaceChildren(`${title}: `, element("span", { className: "hint" }, options));
  markChanges();
  byId("progress").scrollIntoView({ block: "nearest" });
  const finished = await race(request, each => (file ? transcribe : complete)(each, key, signal), state => {
    if (!isLatest()) return; // A race that has been replaced shows nothing.
    results.showText(state.first);
    byId("progress").textContent = progress(state, task.kind === "translation" ? request.prompt.length : 0);
  });
  signal.throwIfAborted();
  const advice = notes(finished, request, model, task);
  // The notes arrive inside a hidden section, so a screen reader is given them with the verdict.
  announce(verdict(finished), element("span", { className: "spoken" }, ` ${advice.join(" ")}`));
  results.show(finished, advice, file);
  byId("race").scrollIntoView({ block: "nearest" });
  byId("status").scrollIntoView({ block: "nearest" });
}

function showRunning(isRunning) {
  if (!isRunning && document.activeElement === byId("cancel")) byId("run").focus();
  byId("cancel").hidden = byId("progress").hidden = !isRunning;
  byId("progress").textContent = controls.model?.speech ? "Sending the recording." : "Warming up.";
}

function markChanges() {
  byId("changed").hidden = !sent || sent === form();
}

function announce(...parts) {
  byId("status").replaceChildren(...parts);
}

/** Show a problem under the field that caused it, or else under the buttons. `null` clears it. */
function report(error) {
  const problem = byId("problem"), cause = causeOf(error);
  for (const id of ["key", "prompt", "file"]) byId(id).setAttribute("aria-invalid", id === cause);
  byId({ key: "key-hint", prompt: "actions", file: "actions" }[cause] ?? "options").before(problem);
  problem.textContent = error ? explain(error, controls) : "";
  if (!error) return;
  if (cause === "key") askForKey();
  if (cause === "prompt" || cause === "file") byId(cause).focus();
  if (problem.textContent.includes("“")) controls.openOptions(); // The advice names a control.
  for (const shown of [byId(cause), problem]) shown?.scrollIntoView({ block: "nearest" });
}

function askForKey() {
  byId("unlock").hidden = false;
  byId("key").focus();
  byId("key").select();
}

byId("form").addEventListener("input", markChanges);
byId("model").addEventListener("change", () => {
  report(null);
  describe().then(markChanges, report);
});
byId("form").addEventListener("submit", event => {
  event.preventDefault();
  run();
});
byId("unlock").addEventListener("submit", event => {
  event.preventDefault();
  report(null);
  describe().then(() => byId(controls.model.speech ? "file" : "prompt").focus(), report);
});
byId("example").addEventListener("click", () => {
  useExample(controls.task.example, controls.model.languages?.source);
  byId("example").focus(); // A phone's keyboard would cover the result.
  byId("form").requestSubmit();
});
byId("record").addEventListener("click", () => {
  report(null);
  (isRecording() ? stopRecording() : record(controls.model)).catch(report);
});
byId("bring-back").addEventListener("click", bringBack);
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
