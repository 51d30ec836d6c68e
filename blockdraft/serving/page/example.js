// Put an example in the text box without losing what was typed there.

import { choose } from "./controls.js";
import { byId } from "./dom.js";

const box = byId("prompt");
const examples = new Set();
let setAside = []; // These are the user's own texts, each with its language. The latest is last.

export function useExample(text, language) {
  setAside.push(...own());
  examples.add(text);
  write({ text, language });
}

/** Whatever has been typed since is set aside in its turn. */
export function bringBack() {
  const latest = setAside.pop();
  setAside.unshift(...own());
  write(latest);
}

function own() {
  const text = box.value;
  return text.trim() && !examples.has(text) ? [{ text, language: byId("source_lang").value }] : [];
}

function write({ text, language }) {
  choose("source_lang", language);
  box.focus();
  box.select();
  // Setting the value would empty the browser's undo history.
  if (!document.execCommand("insertText", false, text)) box.value = text;
  offerReturn();
}

function offerReturn() {
  setAside = setAside.filter(({ text }) => text !== box.value); // Undoing brings a text back too.
  byId("bring-back").hidden = !setAside.length;
}

box.addEventListener("input", offerReturn);
