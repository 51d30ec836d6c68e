// Errors and warnings, in terms of the page's own controls.

import { ApiError } from "./api.js";
import { byId } from "./dom.js";
import { isContest, isSame, isWon } from "./wording.js";

// The server's messages name a request's fields. A control has the id of the field that it sets.
const FIELD = /`([a-z_]+)`/;
const SET_BY = { n: "num_beams", prefix: "task" };
const isForSpeech = () => !byId("recording").hidden;
const controlOf = field => (field === "prompt" && isForSpeech() ? "terms" : (SET_BY[field] ?? field));
// A message may quote the user's text, in which a backtick names no field.
const QUOTATION = /(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")/;
const QUOTATION_OR_FIELD = new RegExp(`${QUOTATION.source}|${FIELD.source}`, "g");

const BY_STATUS = {
  0: "There is no connection to the server. Check that it is running, then run again.",
  413: "The text is larger than this server takes. Shorten it.",
  429: "The server is busy. Run again in a moment.",
  503: "The server is not ready. Run again in a moment.",
};
const DIFFERENT = "Texts can differ if the server relaxes verification, or if two tokens nearly tie.";
const NO_DRAFTER = "This model has no trained drafter, which usually helps. See “blockdraft train”.";

/** A reason of the page's own not to run. `field` is the id of the control at fault, if one is. */
export class Problem extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

/** Return the id of the control that caused an error, if that is known. */
export function causeOf(error) {
  if (error?.status === 401) return "key";
  if (error?.status === 413) return isForSpeech() ? "file" : "prompt";
  return controlOf(error?.field);
}

export function explain(error, controls) {
  if (error instanceof Problem) return error.message;
  if (!(error instanceof ApiError)) return `The page failed: ${error.message}. Copy your text, and reload.`;
  if (error.status === 401) {
    return controls.key ? "That API key is wrong. Check it and try again." : "Enter this server's API key.";
  }
  if (error.status === 413 && isForSpeech()) return error.message || "The file is too large. Split it.";
  if (error.status in BY_STATUS) return BY_STATUS[error.status];
  if (!error.message) return `The server answered with error ${error.status}. Run again in a moment.`;
  if (/has more than [\d,]+ inputs/.test(error.message)) {
    const beams = controls.request().num_beams > 1 ? ", or lower `num_beams`" : "";
    return reword(`The text has more sentences than this server takes at once. Shorten it${beams}.`);
  }
  const isWhole = controls.task.kind === "translation" && !byId("split_sentences").checked;
  const splitting = isWhole && error.message.includes("`truncate`");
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
  if (!best.text.trim() && !notes.length) {
    notes.push(model.speech ? "No speech was heard." : "The model wrote nothing. Try another text.");
  }
  if (drafted && !isSame(race)) notes.push(DIFFERENT);
  const hasGained = isContest(race) && isWon(race);
  if (drafted?.hasWritten && !hasGained && !model.has_trained_drafter) notes.push(NO_DRAFTER);
  return notes.map(reword);
}

/** Name each field by its control's label, or else as the server's flag. */
function reword(message) {
  const name = field => {
    const label = byId(controlOf(field))?.labels?.[0]?.textContent;
    return label ? `“${label}”` : `the server's --${field.replace(/_/g, "-")}`;
  };
  return message
    .replace(/^Input \d+: /, "")
    .replace(QUOTATION_OR_FIELD, (all, field) => (field ? name(field) : all));
}
