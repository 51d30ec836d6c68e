"""Optional dependencies, and the command that fixes an installation."""

from importlib.util import find_spec

from blockdraft.errors import BlockdraftError

_MODULES = {
    "cpu": ("onnxruntime",),
    "fairseq": ("sacremoses", "subword_nmt"),
    "export": (
        "onnx",
        "torch",
        "transformers",
        "safetensors",
        "sacrebleu",
        "rouge_score",
        "jiwer",
        "matplotlib",
    ),
    "serve": ("fastapi", "uvicorn", "prometheus_client", "python_multipart"),
    "speech": ("av",),
    "ray": ("ray",),
    "tensorrt": ("onnx",),
    "tensorrt-rtx": ("onnx",),
}
_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")


def install_command(*extras: str) -> str:
    return f"pip install 'blockdraft[{','.join(extras)}]'"


def require_extra(*extras: str) -> None:
    """Raise unless these extras are installed. Either ONNX Runtime package will do for `cpu`."""
    missing = {extra: [name for name in _MODULES[extra] if find_spec(name) is None] for extra in extras}
    if lacking := [extra for extra in extras if missing[extra]]:
        modules = ", ".join(name for extra in lacking for name in missing[extra])
        raise BlockdraftError(f"This needs {modules}. Run: {install_command(*lacking)}")
    if "cpu" in extras and all(map(_is_installed, _RUNTIMES)):
        raise BlockdraftError(
            f"{' and '.join(_RUNTIMES)} are both installed, and they overwrite each other. Run: "
            f"pip uninstall -y {' '.join(_RUNTIMES)} && {install_command('cpu')} (or gpu in place of cpu)"
        )


def _is_installed(package: str) -> bool:
    from importlib import metadata

    return next(iter(metadata.distributions(name=package)), None) is not None
