"""Run with a release's code on the path, this writes bundles and jobs, and records what they decode to."""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

from blockdraft import Generator, Options
from blockdraft.calibration import CalibrationOptions, calibrate_bundle, search
from blockdraft.cli import main
from blockdraft.export import export_bundle
from blockdraft.training import TrainingOptions, train_drafter

job = json.loads(sys.argv[1])
folder = Path(job["folder"])
export_bundle(job["t5"], folder / "step", precision="fp32,int8")
shutil.copytree(folder / "step", folder / "block")
for kind in ("step", "block"):
    options = TrainingOptions(
        kind=kind, epochs=3, width=32, threads=1, work_dir=folder / "work", device="cpu"
    )
    train_drafter(folder / kind, job["sources"], options=options)
search.PAYS = search.MIN_SPEED_UP = 0  # Each release has one of these. At 0, a preset is always stored.
options = CalibrationOptions(precision="fp32,fp16,int8", minutes=0.05, max_quality_loss=100, threads=1)
calibrate_bundle(folder / "step", job["sources"], options=options)
export_bundle(job["bart"], folder / "sibling", precision="fp32,int8", drafter=job["bart"])
export_bundle(job["fairseq"][0], folder / "fairseq", drafter=job["fairseq"][1])

for name, flags in job["jobs"].items():
    with patch("blockdraft.files.output.Output.finish"):  # as if it had been killed after its last record
        files = "-i", str(folder / name), "-o", str(folder / f"{name}.out")
        main(["generate", str(folder / "step"), *files, *flags], standalone_mode=False)

recorded = []
for name, precision, settings in job["cases"]:
    with Generator.load(folder / name, precision=precision, threads=1) as generator:
        recorded.append(list(map(asdict, generator.generate(job["texts"], Options(**settings)))))
(folder / "recorded.json").write_text(json.dumps(recorded))
