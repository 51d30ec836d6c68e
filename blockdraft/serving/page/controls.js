// The form: what it offers for a model, and the request that it stands for.

import { byId } from "./dom.js";
import { facts, languageName, purpose, taskName } from "./wording.js";

const CHECKBOXES = ["split_sentences", "protect", "truncate"];
const BEAMS = [1, 2, 4, 8];

export class Controls {
  model = null; // This is set when the server has described the model.

  constructor() {
    byId("task").addEventListener("change", () => this.#showTask());
    byId("options").addEventListener("input", () => this.#summariseOptions());
    // The browser can point at an invalid value only if it is in view.
    byId("max_tokens").addEventListener("invalid", () => this.openOptions());
  }

  get key() {
    return byId("key").value.trim();
  }

  get task() {
    return this.model.tasks[byId("task").selectedIndex];
  }

  get couldSplit() {
    return this.task.kind === "translation" && !byId("split_sentences").checked;
  }

  offer(model) {
    const { languages, defaults } = (this.model = model);
    document.title = `${model.name} · Blockdraft`;
    byId("model-name").textContent = model.name;
    byId("facts").textContent = facts(model);
    fill("task", model.tasks.map(task => new Option(taskName(task))));
    for (const [id, chosen] of [["source_lang", languages?.source], ["target_lang", languages?.target]]) {
      fill(id, chosen ? languageOptions(languages.codes, chosen) : []);
    }
    const first = defaults.num_beams === "auto" ? this.task.num_beams : defaults.num_beams;
    const asked = model.tasks.map(task => task.num_beams);
    const counts = new Set(model.has_beams ? [...BEAMS, first, ...asked] : [1]);
    const ascending = [...counts].sort((one, other) => one - other);
    fill("num_beams", ascending.map(count => new Option(count, count, false, count === first)));
    byId("max_tokens").max = model.max_tokens;
    for (const id of CHECKBOXES) byId(id).checked ||= defaults[id];
    this.#showTask();
    this.#summariseOptions();
  }

  useExample() {
    byId("prompt").value = this.task.example;
    byId("source_lang").value = this.model.languages?.source; // The example is in this language.
  }

  openOptions() {
    byId("options").open = true;
  }

  request() {
    const ticked = Object.fromEntries(CHECKBOXES.map(id => [id, byId(id).checked]));
    const beams = Number(byId("num_beams").value);
    return {
      prompt: byId("prompt").value,
      ...this.task.fields,
      ...ticked,
      source_lang: byId("source_lang").value || null,
      target_lang: byId("target_lang").value || null,
      max_tokens: byId("max_tokens").valueAsNumber || null,
      num_beams: beams,
      n: ticked.split_sentences ? 1 : beams,
      drafter: this.model.defaults.drafter === "none" ? "auto" : null, // One side must draft.
    };
  }

  #showTask() {
    byId("purpose").textContent = purpose(this.task, this.model.languages);
    byId("max_tokens").placeholder = this.task.max_tokens;
    byId("example").hidden = !this.task.example;
  }

  /** List the choices beside the heading, so that closing the options hides none. */
  #summariseOptions() {
    const beams = byId("num_beams").value, limit = byId("max_tokens").value;
    const ticked = CHECKBOXES.map(byId).filter(box => box.checked);
    const chosen = [
      beams === "1" ? "1 beam" : `${beams} beams`,
      ...(limit ? [`up to ${limit} tokens`] : []),
      ...ticked.map(box => box.labels[0].textContent.toLowerCase()),
    ];
    byId("option-summary").textContent = chosen.join(", ");
  }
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
