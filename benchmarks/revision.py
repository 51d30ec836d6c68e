"""This checkout beside an earlier git revision: a process each, and each input given to both in turn.

python -m benchmarks.revision 554a935 OLD_BUNDLE NEW_BUNDLE wmt/newstest2013.en-de.en --limit 30

The revision is installed into a temporary folder, which builds its kernels. In place of a revision, give the
folder of a checkout whose kernels are built.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.peers import Output
from benchmarks.race import precision_flag, race
from benchmarks.workload import read_inputs
from blockdraft.engines.processor import cpu_name

# Only the public interface, which every revision has.
WORKER = """
import json, sys
from blockdraft import Generator, Options
bundle, precision, options = json.loads(sys.argv[1])
if hasattr(Options, "raw"):  # Revisions without this option are always raw.
    options = {"raw": True} | options
generator = Generator.load(bundle, backend="cpu", precision=precision)
for line in sys.stdin:
    results = generator.generate(json.loads(line), Options(**options))
    rows = [[row.text, row.token_ids, row.generated_tokens, row.verifier_passes] for row in results]
    print(json.dumps(rows), flush=True)
"""


class Worker:
    def __init__(self, stack: ExitStack, code: Path | str, *settings: object) -> None:
        command, pipe = [sys.executable, "-c", WORKER, json.dumps(settings)], subprocess.PIPE
        self._process = stack.enter_context(
            subprocess.Popen(command, cwd=code, stdin=pipe, stdout=pipe, text=True)
        )

    def __call__(self, texts: list[str]) -> list[Output]:
        print(json.dumps(texts), file=self._process.stdin, flush=True)
        return [Output(*row) for row in json.loads(self._process.stdout.readline())]


@click.command(help=__doc__)
@click.argument("revision")
@click.argument("bundles", nargs=2, type=click.Path(exists=True, resolve_path=True))
@click.argument("inputs")
@click.option("--limit", type=click.IntRange(min=1), default=30, show_default=True)
@click.option("--batch-size", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--options", default="{}", help="More fields of `Options`, as JSON.")
@precision_flag
def main(
    revision: str,
    bundles: tuple[str, str],
    inputs: str,
    limit: int,
    batch_size: int,
    options: str,
    precision: str | None,
) -> None:
    texts, root = read_inputs(inputs)[:limit], Path(__file__).parents[1]
    settings = {"truncate": True, "batch_size": batch_size} | json.loads(options)
    with ExitStack() as stack:
        earlier = (
            Path(revision) if Path(revision).is_dir() else Path(stack.enter_context(TemporaryDirectory()))
        )
        if not Path(revision).is_dir():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", earlier]
            # pip would take a name such as HEAD for a branch.
            commit = subprocess.check_output(["git", "rev-parse", revision], cwd=root, text=True).strip()
            subprocess.run([*install, f"git+{root.as_uri()}@{commit}"], check=True)
        sides = {
            revision: Worker(stack, earlier, bundles[0], precision, settings),
            "This checkout": Worker(stack, root, bundles[1], precision, settings),
        }
        records = race(sides, texts, 1 if batch_size == 1 else 4 * batch_size)
    click.echo(f"{len(texts)} inputs, {precision or 'fp32'}, batch {batch_size}, {cpu_name()}\n")
    click.echo(f"| | Speed over {revision} | Tokens a pass | Same ids |\n| --- | --- | --- | --- |")
    for name, record in records.items():
        cells = (
            record.speed_over(records[revision]),
            record.tokens_per_pass(),
            record.agreement(records[revision]),
        )
        click.echo(f"| {' | '.join([name, *cells])} |")


if __name__ == "__main__":
    main()
