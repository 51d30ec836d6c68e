"""The backends' names, apart from their code so that `--help` need not import it."""

MODULES = {
    "tensorrt": "tensorrt",
    "tensorrt-rtx": "tensorrt_rtx",
}  # what each kind of TensorRT is imported as
BACKENDS = ("auto", "cpu", "cuda", *MODULES)
