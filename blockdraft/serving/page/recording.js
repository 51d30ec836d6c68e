// The recording to transcribe: a file that is chosen or dropped, or what the microphone hears.

import { Problem } from "./advice.js";
import { byId } from "./dom.js";

const input = byId("file"), button = byId("record"), player = byId("player");
let stop = null; // While the microphone is on, this turns it off and waits for its file.

export const isRecording = () => Boolean(stop);

/** Return the file, once any recording has ended, or refuse one that the server would. */
export async function recording({ max_upload_bytes }) {
  await stopRecording();
  const [file] = input.files, most = max_upload_bytes.toLocaleString("en");
  if (!file) throw new Problem("Choose a file, or record one.", "file");
  if (file.size > max_upload_bytes) {
    throw new Problem(`The file is over this server's limit of ${most} bytes. Compress or split it.`, "file");
  }
  return file;
}

export async function stopRecording() {
  await stop?.();
}

export async function record({ max_audio_seconds }) {
  const microphone = await openMicrophone();
  const recorder = new MediaRecorder(microphone, { audioBitsPerSecond: 48_000 });
  // It stops a little before the limit, since a timer may be late.
  const timer = setTimeout(stopRecording, Math.min(980 * max_audio_seconds, 2 ** 31 - 1));
  // The one event comes when it stops, even if that is because the microphone was unplugged.
  const ended = new Promise(resolve => (recorder.ondataavailable = resolve)).then(({ data }) => {
    clearTimeout(timer);
    for (const track of microphone.getTracks()) track.stop();
    stop = null;
    button.textContent = "Record";
    use(new File([data], `recording.${data.type.match(/\/(\w+)/)?.[1] ?? "webm"}`, { type: data.type }));
  });
  stop = () => (recorder.stop(), ended);
  player.pause();
  recorder.start();
  button.textContent = "Stop recording";
}

async function openMicrophone() {
  if (!navigator.mediaDevices) {
    throw new Problem("A browser records only on localhost or over HTTPS. Choose a file instead.", "file");
  }
  button.disabled = true;
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: true });
  } catch {
    throw new Problem("The microphone is missing or not allowed. Allow it, or choose a file.", "file");
  } finally {
    button.disabled = false;
    button.focus();
  }
}

function use(file) {
  const transfer = new DataTransfer();
  transfer.items.add(file);
  input.files = transfer.files;
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

input.addEventListener("input", () => {
  URL.revokeObjectURL(player.src);
  player.pause();
  player.hidden = !input.files.length;
  if (input.files.length) player.src = URL.createObjectURL(input.files[0]);
});
player.addEventListener("error", () => (player.hidden = true)); // The server reads more formats.

// A file may be dropped anywhere, since the browser would otherwise leave the page to play it.
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, event => {
    if (byId("recording").hidden || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") use(event.dataTransfer.files[0]);
  });
}
