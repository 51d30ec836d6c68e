"""Blockdraft against faster-whisper, from file to text, each at its defaults and in a process of its own.

    python -m benchmarks.speech openai/whisper-small

Both sides have the same precision, beams and threads, and are told the language, which faster-whisper would
otherwise encode a window twice to find. They take turns file by file, after one clip to warm up.
"""

import argparse
import json
import wave
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import ctranslate2
import jiwer
import numpy as np
from transformers import AutoTokenizer
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from benchmarks.peers import DTYPES, Worker
from benchmarks.workload import find_inputs
from blockdraft.checkpoints import cache_folder, find_bundle
from blockdraft.engines.processor import cpu_name
from blockdraft.speech.audio import RATE, Recording

_SCRIPT = """
import json, sys, time
sys.modules.update(torch=None, transformers=None)
model, precision, threads, beams = json.loads(sys.argv[1])
{}
for line in sys.stdin:
    start = time.perf_counter()
    text = transcribe(*json.loads(line))
    seconds = time.perf_counter() - start
    peak = next(int(row.split()[1]) for row in open("/proc/self/status") if row.startswith("VmHWM"))
    print(json.dumps([text, seconds, peak * 1024]), flush=True)
"""
_OURS = """
from blockdraft import Generator, Options
generator = Generator.load(model, backend="cpu", precision=precision, threads=threads)
def transcribe(path, language):
    [result] = generator.transcribe(path, Options(language=language, num_beams=beams))
    assert not result.error, result.error
    return result.text
"""
_THEIRS = """
from faster_whisper import WhisperModel
whisper = WhisperModel(model, device="cpu", compute_type=precision, cpu_threads=threads)
def transcribe(path, language):
    return "".join(each.text for each in whisper.transcribe(path, language, beam_size=beams)[0])
"""
_CLIP_SECONDS = 8  # The clips of about 10 s are those of at least this length.


@dataclass(frozen=True)
class Sample:
    path: Path
    language: str
    text: str


def workloads(listing: Path, scratch: Path) -> dict[str, tuple[list[Sample], int]]:
    """Return each workload's files and beams. The LJ Speech clips are consecutive, and are joined."""
    rows = map(json.loads, listing.read_text(encoding="utf-8").splitlines())
    samples = [Sample(listing.parent.resolve() / row["audio"], row["language"], row["text"]) for row in rows]
    clips = {each: Recording(each.path).peek(60 * RATE) for each in samples if "ljspeech" in each.path.parts}
    with wave.open(str(path := scratch / "joined.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((np.concatenate([*clips.values()]).clip(-1, 1) * 32767).astype("<i2").tobytes())
    joined = [Sample(path, "en", " ".join(each.text for each in clips))]
    others = [each for each in samples if each not in clips]
    return {
        "joined": (joined, 1),
        "joined-beam-5": (joined, 5),
        "clips": ([each for each, sound in clips.items() if len(sound) >= _CLIP_SECONDS * RATE], 1),
        **{
            f"librivox-{code}": ([each for each in others if each.language == code], 1)
            for code in sorted({each.language for each in others})
        },
    }


def converted(model: str, precision: str) -> Path:
    folder = cache_folder() / "ctranslate2" / f"{model.replace('/', '--')}-{precision}"
    if not (folder / "tokenizer.json").exists():
        converter = ctranslate2.converters.TransformersConverter(
            model, copy_files=["preprocessor_config.json"]
        )
        converter.convert(str(folder), quantization=DTYPES[precision], force=True)
        AutoTokenizer.from_pretrained(model).backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def compare(
    model: str, precision: str, threads: int, samples: list[Sample], beams: int, warm_up: Sample
) -> str:
    bundle = find_bundle(model, task=None, prefix=None, precision=precision).folder
    sides = (_OURS, bundle, precision), (_THEIRS, converted(model, precision), DTYPES[precision])
    with ExitStack() as stack:
        workers = []
        for script, folder, dtype in sides:
            workers.append(Worker(stack, _SCRIPT.format(script), [str(folder), dtype, threads, beams]))
            workers[-1].ask([str(warm_up.path), warm_up.language])
        answers = [[worker.ask([str(each.path), each.language]) for worker in workers] for each in samples]
    normalise, seconds, errors, peaks = BasicTextNormalizer(), [], [], []
    for own in zip(*answers, strict=True):
        texts, times, memory = zip(*own, strict=True)
        seconds.append(sum(times))
        errors.append(
            100 * jiwer.wer([normalise(each.text) for each in samples], list(map(normalise, texts)))
        )
        peaks.append(max(memory) / 1e6)
    figures = "{:.1f} : {:.1f} | {:.1f} : {:.1f} | {:,.0f} : {:,.0f}".format(*seconds, *errors, *peaks)
    return f"{seconds[1] / seconds[0]:.2f}x | {figures}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"], choices=["fp32", "int8"])
    parser.add_argument("--workloads", nargs="+", help="Run only these rows of the table.")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if (listing := find_inputs("speech/transcripts.jsonl")) is None:
        print("Skipped: there is no speech/transcripts.jsonl under $BLOCKDRAFT_DATA/data.")
        return
    print(f"{arguments.model} on {cpu_name()}, {arguments.threads} threads. Blockdraft : faster-whisper.\n")
    print("| Workload | Precision | Speed-up | Seconds | WER, % | Peak MB |\n" + "| --- " * 6 + "|")
    with TemporaryDirectory() as scratch:
        known = workloads(listing, Path(scratch))
        for name in arguments.workloads or known:
            for precision in arguments.precisions:
                figures = compare(
                    arguments.model, precision, arguments.threads, *known[name], known["clips"][0][0]
                )
                print(f"| {name} | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
