// Errors and warnings, in terms of the page's own controls.

import { ApiError } from "./api.js";
import { byId } from "./dom.js";
import { isSame, isWon } from "./wording.js";

// The server's messages name a request's fields. A control has the id of the field that it sets.
const FIELD = /`([a-z_]+)`/g;
const SET_BY = { n: "num_beams", prefix: "task" };

const BY_STATUS = {
  0: "There is no connection to the server. Check that it is running, then run again.",
  413: "The text is larger than this server takes. Shorten it.",
  429: "The server is busy. Run again in a moment.",
  503: "The server is not ready. Run again in a moment.",
};
const NO_ALTERNATIVES = "Alternatives are for a whole output. To list them, untick `split_sentences`.";
const DIFFERENT = "Texts can differ if the server relaxes verification, or if two tokens nearly tie.";
const NO_DRAFTER = "This model has no trained drafter, which usually helps. See “blockdraft train”.";

export function explain(error, controls) {
  if (!(error instanceof ApiError)) return `The page failed: ${error.message}. Reload it.`;
  if (error.status === 401) {
    return controls.key ? "That API key is wrong. Check it and try again." : "Enter this server's API key.";
  }
  if (error.status in BY_STATUS) return BY_STATUS[error.status];
  if (!error.message) return `The server answered with error ${error.status}. Run again in a moment.`;
  if (/has more than [\d,]+ inputs/.test(error.message)) {
    return reword("The text has too many sentences or beams. Shorten it, or lower `num_beams`.");
  }
  const splitting = error.message.includes("`truncate`") && controls.couldSplit;
  return reword(error.message + (splitting ? " To translate all of it, tick `split_sentences`." : ""));
}

export function notes(race, request, model, task) {
  const { drafted, plain } = race, { best } = drafted ?? plain;
  let notes = [...(best.warnings ?? [])];
  if (best.finish_reason === "length") {
    // The server warns of this only for a translation, and only at its own limit.
    const limit = request.max_tokens ?? task.max_tokens;
    const remedy = limit < model.max_tokens ? "Raise `max_tokens`, or shorten the text" : "Shorten the text";
    const others = notes.filter(warning => !warning.includes("`max_tokens`"));
    notes = [`The output was cut off at the length limit of ${limit} tokens. ${remedy}.`, ...others];
  }
  if (request.num_beams > request.n) notes.push(NO_ALTERNATIVES);
  if (drafted && !isSame(race)) notes.push(DIFFERENT);
  if (drafted?.tokens && !isWon(race) && !model.has_trained_drafter) notes.push(NO_DRAFTER);
  return notes.map(reword);
}

/** Name each field by its control's label, and drop the remedies for which the page has no control. */
function reword(message) {
  const label = field => byId(SET_BY[field] ?? field)?.labels?.[0]?.textContent;
  const isUsable = clause => [...clause.matchAll(FIELD)].every(([, field]) => label(field));
  const name = field => (label(field) ? `“${label(field)}”` : `the server's ${field.replace(/_/g, " ")}`);
  return message
    .replace(/^Input \d+: /, "")
    .replace(/, or [^.]*/g, clause => (isUsable(clause) ? clause : ""))
    .replace(FIELD, (_, field) => name(field));
}
