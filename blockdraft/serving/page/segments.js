// A transcript's segments, each of which can be played, and its files to download.

import { byId, element } from "./dom.js";

const player = byId("player"), table = byId("segments"), downloads = byId("downloads");

export function listSegments({ text, srt, vtt, segments }, file) {
  for (const link of downloads.querySelectorAll("a")) URL.revokeObjectURL(link.href);
  const stem = file.name.replace(/\.[^.]*$/, "") || "transcript";
  const link = (name, ending, content) => {
    const href = URL.createObjectURL(new Blob([content], { type: "text/plain;charset=utf-8" }));
    return element("a", { href, download: `${stem}.${ending}` }, `Download ${name}`);
  };
  downloads.replaceChildren(
    link("text", "txt", `${text}\n`),
    link("SRT", "srt", srt),
    link("WebVTT", "vtt", vtt),
    link("JSON", "json", JSON.stringify({ text, segments })),
  );
  table.tBodies[0].replaceChildren(...segments.map(segment => row(segment, file)));
  table.hidden = !segments.length;
}

function row({ start, text }, file) {
  const time = `${Math.floor(start / 60)}:${String(Math.floor(start % 60)).padStart(2, "0")}`;
  const button = element("button", { type: "button", ariaLabel: `Play from ${time}` }, time);
  button.disabled = player.hidden || file !== byId("file").files[0];
  button.addEventListener("click", () => {
    player.currentTime = start;
    player.play().catch(() => {}); // A pause may come before it starts.
  });
  return element("tr", {}, element("td", {}, button), element("td", { dir: "auto" }, text));
}

// The player now holds another recording than these times belong to.
byId("file").addEventListener("input", () => {
  for (const button of table.querySelectorAll("button")) button.disabled = true;
});
