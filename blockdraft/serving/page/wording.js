// Sentences about the model and about a race.

const EVEN = 1.05; // Times that are nearer than this factor are a draw.
const MIN_PERCENT = 5; // With less than this drafted, drafting cannot save more than a draw allows.
const LANGUAGE_NAMES = new Intl.DisplayNames(["en"], { type: "language" });

export function languageName(code) {
  try {
    return LANGUAGE_NAMES.of(code);
  } catch {
    return code; // It is not a language tag.
  }
}

export function taskName({ kind, source, target, prefix }) {
  if (kind === "transcription") return "Transcribe";
  if (kind === "speech_translation") return "Translate to English";
  if (kind === "summary") return "Summarise";
  if (target) return `Translate ${source ? `${languageName(source)} ` : ""}to ${languageName(target)}`;
  if (kind === "instruction") return "Your own instruction";
  return prefix.trim() || (kind === "translation" ? "Translate" : "No instruction");
}

export function purpose({ kind, source, target, prefix }, languages) {
  if (kind === "transcription") return "This model writes down what is said in a recording.";
  if (kind === "speech_translation") return "This model translates a recording into English text.";
  if (kind === "summary") return "This model summarises a text.";
  if (kind === "instruction") return "This model follows the instruction that your text starts with.";
  if (kind === "other") {
    const instruction = prefix ? `, with the instruction “${prefix.trim()}”` : "";
    return `This model turns one text into another${instruction}.`;
  }
  const count = languages && Object.keys(languages.codes).length;
  if (languages?.source) return `This model translates between ${count} languages.`;
  const into = count ? ` into ${count} languages` : target ? ` into ${languageName(target)}` : "";
  return `This model translates ${source ? languageName(source) : "text"}${into}.`;
}

export function facts(model) {
  const parameters = model.parameters.toLocaleString("en", { notation: "compact" });
  const reach = model.speech ? "speech" : `up to ${model.max_source_tokens.toLocaleString("en")} tokens`;
  return (
    `${model.checkpoint} has ${parameters} parameters and runs in ${model.precision}. ` +
    `It reads ${reach}, and has ${model.has_trained_drafter ? "a" : "no"} trained drafter.`
  );
}

export function uploadLimits({ max_upload_bytes: bytes, max_audio_seconds: seconds }) {
  const size = bytes < 1e6 ? `${bytes.toLocaleString("en")} bytes` : `${Math.floor(bytes / 1e6)} MB`;
  const length = seconds % 60 || seconds === 60 ? `${seconds} seconds` : `${seconds / 60} minutes`;
  return `Choose or drop an audio or video file, or record. This server takes up to ${size} and ${length}.`;
}

export function duration(ms) {
  return ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`;
}

export function pace(speed) {
  if (speed === 1) return "in real time";
  return speed < 1 ? `at 1/${Math.round(1 / speed)} speed` : `at ${speed}× speed`;
}

export function method({ times: { drafted, plain }, plain: { best } }) {
  const range = times => `${duration(times[0])} to ${duration(times.at(-1))}`;
  const runs =
    plain.length === 1
      ? "once, so expect some noise"
      : `${plain.length} times. These are the median runs, of ${range(drafted)} with drafting and ` +
        `${range(plain)} without`;
  return (
    "The race is a replay on one clock. Run together, the two would slow each other, so " +
    `${best.transcript ? "" : "after a warm-up "}each was timed alone, ${runs}. ` +
    "Times include the network and any other load on the server."
  );
}

/** `expected` is a guess at the output's length, or 0. A run that has ended gives a better one. */
export function progress({ first, current, seconds }, expected) {
  if (!current) return `Warming up, for ${seconds} s so far.`;
  const { run, side, round } = current, written = run.best.text.length;
  const whole = first.drafted?.ms ? first.drafted.best.text.length : expected;
  const share = run.best.progress ?? (whole ? written / whole : null);
  const done =
    share === null
      ? `${written.toLocaleString("en")} characters written`
      : `about ${Math.min(Math.floor(100 * share), 99)}% done`;
  const name = side === "drafted" ? "With drafting" : "Plain";
  return `${name}${round > 1 ? `, round ${round}` : ""}: ${done}, after ${seconds} s in all.`;
}

/** Write scores with as many significant digits as it takes to tell them apart. */
export function scores(values) {
  for (let digits = 4; ; digits++) {
    const written = values.map(value => value.toPrecision(digits));
    if (new Set(written).size === new Set(values).size) return written;
  }
}

/** Unless enough was drafted, both sides made the same passes, and their times differ only by noise. */
export function isContest({ drafted }) {
  return drafted?.percent >= MIN_PERCENT;
}

export function isSame({ drafted, plain }) {
  return drafted.choices.every((choice, index) => choice.text === plain.choices[index].text);
}

export function isWon({ drafted, plain }) {
  return plain.ms > EVEN * drafted.ms;
}

export function verdict(race) {
  const { drafted, plain } = race;
  if (!drafted) return "Beam search is not drafted, so there is no race. Choose 1 beam to see one.";
  const text = isSame(race) ? "the same text" : "different text";
  if (!drafted.tokens && !drafted.best.warnings) return `There is nothing to decode, so both give ${text}.`;
  if (!isContest(race)) return `${whyUndrafted(drafted)}, so there is no winner. Both give ${text}.`;
  const ratio = Math.max(plain.ms / drafted.ms, drafted.ms / plain.ms);
  if (ratio <= EVEN) return `Both took about as long, with ${text}.`;
  return `${isWon(race) ? "Drafting" : "Plain decoding"} was ${ratio.toFixed(2)}× as fast, with ${text}.`;
}

function whyUndrafted(run) {
  if (!run.hasWritten) return "None of this text is the model's";
  if (run.marked(true)) return "Almost nothing was drafted";
  return "Nothing was drafted, since no guess was both worth checking and right";
}
