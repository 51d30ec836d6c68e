// Time both kinds of decoding. Two streams at once would share a batch and the cores, so they take turns.

export const SIDES = ["drafted", "plain"];

// Cutting the user's own text short would put warnings in the server's log, and fail if it is strict.
const WARM_UP = { prompt: "The ferry is late.", max_tokens: 8, min_tokens: 0, raw: true, strict: false };
const PROGRESS_MS = 1000; // Drawing is rare, since it takes CPU time from a server on the same machine.

/** One request, with the time at which each piece of its best output arrived. */
class Run {
  choices = [];
  arrivals = []; // Each is { ms, length }, with the number of characters that had arrived by then.
  ms = null; // This is set when the run ends.
  tokens = 0;

  get best() {
    return this.choices[0] ?? { text: "" };
  }

  /** Whether the model wrote any of the text. The rest passed through from the source. */
  get hasWritten() {
    return Boolean(this.marked(true) || this.marked(false));
  }

  /** The drafted part of what the model wrote, in whole percent. */
  get percent() {
    const [drafted, own] = [true, false].map(kind => this.marked(kind).length);
    return drafted && Math.round(100 * drafted / (drafted + own));
  }

  marked(drafted) {
    return (this.best.spans ?? []).filter(span => span.drafted === drafted).map(span => span.text).join("");
  }

  lengthAt(ms) {
    return this.arrivals.findLast(arrival => arrival.ms <= ms)?.length ?? 0;
  }

  async record(events) {
    const start = performance.now();
    for await (const { choices, usage } of events) {
      for (const part of choices) {
        const before = this.choices[part.index] ?? { text: "" };
        this.choices[part.index] = { ...before, ...part, text: before.text + part.text };
        const length = this.best.text.length + (this.best.tentative?.length ?? 0);
        this.arrivals.push({ ms: performance.now() - start, length });
      }
      if (usage) this.tokens = usage.completion_tokens;
    }
    this.ms = this.arrivals.at(-1).ms;
  }
}

/**
 * Return each side's run with the median time, and as `times`, each side's times in ascending order.
 * Beam search is never drafted, so with beams there is only one plain run.
 * `complete(request)` gives a request's events. If the race is slow or breaks, `show` is given its state:
 * each side's `first` run, the `current` run with its side and round, and the `seconds` so far.
 */
export async function race(request, complete, show) {
  // A server that samples then draws the same text on both sides. For a recording, it always does.
  const shared = request.file ? request : { ...request, seed: Math.floor(Math.random() * 2 ** 31) };
  const requests = { drafted: { ...shared, spans: true }, plain: { ...shared, drafter: "none" } };
  const runs = { drafted: [], plain: [] };
  const started = Date.now();
  let current = null;

  function showState() {
    const first = { drafted: runs.drafted[0], plain: runs.plain[0] };
    show({ first, current, seconds: Math.round((Date.now() - started) / 1000) });
  }

  async function time(side) {
    const run = new Run();
    current = { run, side, round: runs[side].push(run) };
    await run.record(complete(requests[side]));
    return run;
  }

  const timer = setInterval(showState, PROGRESS_MS);
  try {
    if (request.num_beams > 1) return { plain: await time("plain") };
    // The shortest recording costs a whole window, so the server's own warm-up must do.
    for (const side of request.file ? [] : SIDES) {
      await new Run().record(complete({ ...requests[side], ...WARM_UP }));
    }
    for (let round = 0; round < rounds(runs); round++) {
      for (const side of round % 2 ? SIDES.toReversed() : SIDES) await time(side);
    }
  } catch (error) {
    showState();
    throw error;
  } finally {
    clearInterval(timer);
  }
  const finished = { times: {} };
  for (const side of SIDES) {
    const ascending = runs[side].toSorted((one, other) => one.ms - other.ms);
    finished[side] = ascending[(ascending.length - 1) / 2];
    finished.times[side] = ascending.map(run => run.ms);
  }
  return finished;
}

/** Return as many rounds as a user will wait for. The number is odd, so that the median is a real run. */
function rounds({ drafted, plain }) {
  const ms = plain.length ? drafted[0].ms + plain[0].ms : 0;
  return ms < 400 ? 5 : ms < 1500 ? 3 : 1;
}
