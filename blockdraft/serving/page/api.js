// Requests to the server. Whatever goes wrong with one is an ApiError, unless the caller aborted it.

export class ApiError extends Error {
  /** `status` is 0 if the connection failed. The server's error gives the rest, if it sent one. */
  constructor(status, { message = "", param } = {}) {
    super(message);
    this.status = status;
    this.field = param;
  }
}

export async function fetchModel(name, key, signal) {
  const response = await send(`page/model?name=${encodeURIComponent(name)}`, key, { signal });
  return connected(response.json(), signal);
}

/** Yield the events of a streamed completion. */
export function complete(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  return events("v1/completions", key, { body, signal, headers: { "Content-Type": "application/json" } });
}

/** Yield the events of a streamed transcription, in the form of a completion's. */
export async function* transcribe({ route, ...request }, key, signal) {
  const body = new FormData();
  const fields = { ...request, stream: true, live: true, response_format: "verbose_json" };
  for (const [name, value] of Object.entries(fields)) if (value !== null) body.append(name, value);
  for await (const event of events(`v1/audio/${route}`, key, { body, signal })) {
    const { type, delta = "", text, progress, spans, warnings, segments } = event;
    const part = { index: 0, text: delta, tentative: "" };
    if (type === "transcript.text.tentative") Object.assign(part, { tentative: text, progress });
    if (segments) Object.assign(part, { spans, warnings, transcript: event });
    const usage = segments && { completion_tokens: segments.flatMap(each => each.tokens).length };
    yield { choices: [part], usage };
  }
}

async function* events(path, key, options) {
  const { signal } = options, response = await send(path, key, { ...options, method: "POST" });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await connected(reader.read(), signal);
    if (done) throw new ApiError(0);
    const lines = (pending + value).split("\n\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(response.status, event.error);
      yield event;
    }
  }
}

async function send(path, key, options) {
  const headers = { ...options.headers };
  // A header holds bytes, and the server compares them with the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await connected(fetch(path, { ...options, headers }), options.signal);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
  throw new ApiError(response.status, body?.error ?? {});
}

function connected(promise, signal) {
  return promise.catch(() => {
    throw signal?.aborted ? signal.reason : new ApiError(0);
  });
}
