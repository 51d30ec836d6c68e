// The form's choices: what it offers for a model, and the request that it stands for.

import { byId } from "./dom.js";
import { facts, languageName, purpose, taskName, uploadLimits } from "./wording.js";

const SELECTS = ["task", "source_lang", "target_lang", "language", "num_beams"];
const AUTOMATIC = ["split_sentences", "protect"]; // The server decides these unless it is told.
const CHECKBOXES = ["raw", ...AUTOMATIC, "truncate"];
const BEAMS = [1, 2, 4, 8];

export class Controls {
  model = null; // This is set when the server has described the model.
  #clicked = {}; // A box that is not here shows the server's default.

  constructor() {
    byId("form").addEventListener("input", ({ target }) => {
      if (CHECKBOXES.includes(target.id)) this.#clicked[target.id] = target.checked;
      // What suits a translation would spoil a summary.
      if (target.id === "task") for (const id of AUTOMATIC) delete this.#clicked[id];
      if (this.model) this.#show();
    });
    // The browser can point at an invalid value only if it is in view.
    byId("max_tokens").addEventListener("invalid", () => this.openOptions());
  }

  get key() {
    return byId("key").value.trim();
  }

  get task() {
    return this.model.tasks[byId("task").selectedIndex];
  }

  /** The task with its languages, and the options, each in words. */
  get heading() {
    const language = id => this.model.languages?.codes[byId(id).value];
    const source = language("source_lang"), target = language("target_lang");
    const task = { ...this.task, ...(source && { source }), ...(target && { target }) };
    return [taskName(task), byId("option-summary").textContent];
  }

  /** Offer the model's choices. Unless it is a new choice, those on show stay chosen if it has them. */
  offer(model, isNewChoice) {
    const before = isNewChoice ? [] : SELECTS.map(id => byId(id).value);
    if (isNewChoice && this.model) for (const id of AUTOMATIC) delete this.#clicked[id];
    fill("model", model.models.map(name => new Option(name, name, false, name === model.name)));
    const { languages, speech, defaults, tasks } = (this.model = model);
    document.title = `${model.name} · Blockdraft`;
    byId("model-name").textContent = model.name;
    byId("facts").textContent = facts(model);
    fill("task", tasks.map(task => new Option(taskName(task))));
    for (const [id, chosen] of [["source_lang", languages?.source], ["target_lang", languages?.target]]) {
      fill(id, chosen ? languageOptions(languages.codes, chosen) : []);
    }
    const spoken = speech ? languageOptions(speech.codes, speech.default) : [];
    fill("language", speech ? [new Option("Detect", "auto"), ...spoken] : []);
    byId("file-hint").textContent = uploadLimits(model);
    for (const part of document.querySelectorAll("[data-reads]")) {
      part.hidden = part.dataset.reads !== (speech ? "speech" : "text");
    }
    byId("max_tokens").disabled = Boolean(speech); // A value that is out of sight must not stop a run.
    const first = defaults.num_beams === "auto" ? this.task.num_beams : defaults.num_beams;
    const counts = new Set(model.has_beams ? [...BEAMS, first, ...tasks.map(task => task.num_beams)] : [1]);
    const ascending = [...counts].sort((one, other) => one - other);
    fill("num_beams", ascending.map(count => new Option(count, count, false, count === first)));
    before.forEach((value, place) => choose(SELECTS[place], value));
    byId("max_tokens").max = model.max_tokens;
    this.#show();
  }

  /** Unless it is raw, a text that starts with a task's instruction gets that task from the server. */
  followInstruction() {
    const text = byId("prompt").value.trimStart().toLowerCase();
    const prefixes = this.model.tasks.map(task => task.prefix.trim().toLowerCase());
    const named = prefixes.findIndex(prefix => prefix.endsWith(":") && text.startsWith(prefix));
    if (named < 0 || !this.task.prefix || byId("raw").checked) return;
    byId("task").selectedIndex = named;
    this.#show();
  }

  openOptions() {
    byId("options").open = true;
  }

  request() {
    const beams = Number(byId("num_beams").value);
    const drafter = this.model.defaults.drafter === "none" ? "auto" : null; // One side must draft.
    const shared = { model: this.model.name, num_beams: beams, drafter };
    if (this.model.speech) {
      const route = this.task.kind === "transcription" ? "transcriptions" : "translations";
      const prompt = byId("terms").value, raw = this.#clicked.raw ?? null;
      return { ...shared, route, language: byId("language").value, prompt, raw };
    }
    return {
      ...shared,
      prompt: byId("prompt").value,
      ...this.task.fields,
      ...this.#clicked,
      source_lang: byId("source_lang").value || null,
      target_lang: byId("target_lang").value || null,
      max_tokens: byId("max_tokens").valueAsNumber || null,
      n: beams,
    };
  }

  #show() {
    const { task, model } = this, given = id => this.#clicked[id] ?? model.defaults[id];
    const from = byId("source_lang").value;
    const translates = task.kind === "translation" && !(from && from === byId("target_lang").value);
    for (const id of CHECKBOXES) {
      const isOpen = given(id) === null && !given("raw");
      byId(id).checked = given(id) ?? (isOpen && translates);
      byId(id).indeterminate = isOpen && task.kind === "instruction"; // The text will decide.
    }
    byId("purpose").textContent = purpose(task, model.languages);
    byId("example").hidden = !task.example;

    // The options are listed beside their heading, so that closing them hides none.
    const beams = byId("num_beams").value, limit = !model.speech && byId("max_tokens").value;
    const ticked = CHECKBOXES.map(byId).filter(box => box.checked && !box.closest(".check").hidden);
    byId("option-summary").textContent = [
      beams === "1" ? "1 beam" : `${beams} beams`,
      ...(limit ? [`up to ${limit} tokens`] : []),
      ...(model.speech && byId("terms").value ? ["names and terms"] : []),
      ...ticked.map(box => box.labels[0].textContent.toLowerCase()),
    ].join(", ");
  }
}

/** Choose an option, if the select has it. */
export function choose(id, value) {
  if ([...byId(id).options].some(option => option.value === value)) byId(id).value = value;
}

/** A select that leaves no choice is hidden. */
function fill(id, options) {
  byId(id).replaceChildren(...options);
  byId(id).closest(".field").hidden = options.length < 2;
}

function languageOptions(codes, chosen) {
  const option = ([code, iso]) => new Option(`${languageName(iso)} (${code})`, code, false, code === chosen);
  return Object.entries(codes).map(option).sort((one, other) => one.text.localeCompare(other.text));
}
