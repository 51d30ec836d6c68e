// Show a race: the notes, both recorded runs on one clock, and the alternatives.

import { byId, element } from "./dom.js";
import { SIDES } from "./race.js";
import { listSegments } from "./segments.js";
import { duration, isContest, method, pace, scores } from "./wording.js";

const SPEEDS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100];
const MAX_REPLAY_MS = 4000;
const SPAN_CLASSES = { true: "drafted", false: "own", null: "passed" };

const clock = byId("clock");
let shown = null; // This is the race, with its length in ms and the speed of its replay.
let frame = 0;

export function clear() {
  cancelAnimationFrame(frame);
  for (const id of ["race", "timing", "method", "segments", "alternatives"]) byId(id).hidden = true;
  byId("notes").replaceChildren();
}

/** Show the text so far, without times. A side that has not started is undefined. */
export function showText(runs) {
  for (const side of SIDES) write(side, runs[side]?.best ?? { text: "" });
  byId("drafted-side").hidden = !runs.drafted;
  byId("drafted-share").textContent = "";
  byId("passed-legend").hidden = !runs.drafted?.marked(null).trim();
  byId("race").hidden = !SIDES.some(side => runs[side]?.best.text || runs[side]?.best.tentative);
}

export function show(race, notes, file) {
  showText(race);
  byId("race").hidden = false;
  byId("notes").replaceChildren(...notes.map(note => element("li", {}, note)));
  if (file) listSegments((race.drafted ?? race.plain).best.transcript, file);
  else listAlternatives(race.plain.choices);
  if (race.drafted?.hasWritten) byId("drafted-share").textContent = `${race.drafted.percent}% of the text`;
  if (!isContest(race)) return;

  const end = Math.max(race.drafted.ms, race.plain.ms);
  shown = { ...race, end, speed: SPEEDS.find(speed => end / speed <= MAX_REPLAY_MS) ?? SPEEDS.at(-1) };
  byId("method").textContent = method(race);
  byId("pace").textContent = pace(shown.speed);
  byId("timing").hidden = byId("method").hidden = false;
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) seek(end);
  else replay();
}

function replay() {
  cancelAnimationFrame(frame);
  const start = performance.now();
  (function advance() {
    const ms = Math.min((performance.now() - start) * shown.speed, shown.end);
    seek(ms);
    if (ms < shown.end) frame = requestAnimationFrame(advance);
  })();
}

/** Show what each side had written `ms` after its own start. */
function seek(ms) {
  clock.value = clock.max * ms / shown.end;
  clock.setAttribute("aria-valuetext", duration(ms));
  for (const side of SIDES) {
    const run = shown[side], track = byId(`${side}-track`), elapsed = Math.min(ms, run.ms);
    track.classList.toggle("finished", ms >= run.ms);
    track.querySelector(".bar").style.width = `${100 * elapsed / shown.end}%`;
    track.querySelector(".time").textContent = duration(elapsed);
    write(side, run.best, run.lengthAt(ms));
  }
}

/** Write the first `length` characters. In a long stream the spans may end before the text does. */
function write(side, { text, spans = [], tentative = "" }, length = text.length) {
  const nodes = [];
  let start = 0;
  for (const span of spans) {
    if (start >= length) break;
    const written = span.text.slice(0, length - start);
    nodes.push(element("span", { className: SPAN_CLASSES[span.drafted] }, written));
    start += written.length;
  }
  const unwritten = element("span", { className: "unwritten" }, text.slice(length));
  const pending = tentative && element("span", { className: "muted" }, text ? " " : "", tentative);
  byId(`${side}-text`).replaceChildren(...nodes, text.slice(start, length), unwritten, pending);
}

function listAlternatives(choices) {
  const scored = choices.filter(choice => choice.score !== undefined);
  const words = text => text.split(/([\s\p{P}]+)/u); // What lies between words is at the odd places.
  const best = new Set(words(choices[0].text));
  const stress = (word, place) => (place % 2 || best.has(word) ? word : element("b", {}, word));
  const output = text => element("td", { dir: "auto" }, ...words(text).map(stress));
  const figures = scores(scored.map(choice => choice.score));
  const row = ({ text }, place) => element("tr", {}, element("td", {}, figures[place]), output(text));
  byId("alternatives").tBodies[0].replaceChildren(...scored.map(row));
  byId("alternatives").hidden = scored.length < 2;
}

byId("replay").addEventListener("click", replay);
clock.addEventListener("input", () => {
  cancelAnimationFrame(frame);
  seek(shown.end * (clock.value / clock.max));
});
