"""Instructions for each weight in the inner loops of the matrix product, counted in a compiler's assembly.

python -m tests.engines.native.instructions neon_dotprod --compiler aarch64-linux-gnu-g++

It runs nothing, so it needs no such processor. A count is not a time.
"""

import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import click

KERNELS = Path(__file__).parents[3] / "blockdraft/engines/native/kernels"
FORMATS = ("fp32", "bf16", "fp16", "int8")

_FLAGS = "-std=c++20 -O3 -fPIC -ffp-contract=off -fno-schedule-insns -fno-strict-aliasing"  # as in setup.py
_TILE = re.compile(r"^_Z\w+multiply_tileILNS_6FormatE(\d)ELi(\d+)E\w+:(.*?)\.cfi_endproc", re.M | re.S)
# Each of these instructions comes once for a vector of sums, whose lanes take one weight, or four in INT8.
_MULTIPLY = re.compile(r"\s(fmla|sdot|sadalp|vfmadd\w+|vpdpbusd|vpmaddubsw)\s")
_STACK = re.compile(r"\[sp|\[x29|\(%r[sb]p")


class Loop(NamedTuple):
    instructions_per_weight: float
    spills: int  # This many instructions use the stack.


def inner_loops(source: str, compiler: str) -> dict[tuple[str, int], Loop]:
    """Return the loop of each format and number of tokens."""
    command = [*shlex.split(compiler), *_FLAGS.split(), "-w", "-S", "-o", "-", KERNELS / f"{source}.cpp"]
    assembly = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {
        (FORMATS[int(index)], int(tokens)): _count(body, FORMATS[int(index)], int(tokens))
        for index, tokens, body in _TILE.findall(assembly)
    }


def _count(body: str, format: str, tokens: int) -> Loop:
    """The inner loop is the shortest stretch that multiplies, from a label to a jump back to it."""
    loops = [
        re.findall(r"^\t[a-z].*", found[2], re.M)
        for found in re.finditer(r"^(?=(\.L\w+):(.*?\t(?:b\.?\w\w|cbnz|j\w+)\t[^\n]*\1$))", body, re.M | re.S)
        if _MULTIPLY.search(found[2])
    ]
    loop = min(loops, key=len)
    products = [line for line in loop if _MULTIPLY.search(line)]
    lanes = 16 if "zmm" in products[0] else 8 if "ymm" in products[0] else 4
    weights = len(products) * lanes * (4 if format == "int8" else 1) / tokens
    return Loop(len(loop) / weights, sum(bool(_STACK.search(line)) for line in loop))


@click.command(help=__doc__)
@click.argument("source", type=click.Choice(["avx2", "avx512", "neon", "neon_dotprod"]))
@click.option("--compiler", default="c++", show_default=True)
def main(source: str, compiler: str) -> None:
    click.echo("| Weights | Tokens | Instructions a weight | Uses of the stack |\n| --- | --- | --- | --- |")
    for (format, tokens), loop in sorted(inner_loops(source, compiler).items()):
        click.echo(f"| {format} | {tokens} | {loop.instructions_per_weight:.2f} | {loop.spills} |")


if __name__ == "__main__":
    main()
