"""The names of backends and graph forms, apart from their code so that `--help` need not import it."""

MODULES = {
    "tensorrt": "tensorrt",
    "tensorrt-rtx": "tensorrt_rtx",
}  # what each kind of TensorRT is imported as
CPU_BACKENDS = ("cpu", "onnxruntime")  # the fused engine, and its reference and fallback
BACKENDS = ("auto", *CPU_BACKENDS, "cuda", *MODULES)

# The forms in which TensorRT is given a graph, each plainer than the one before, and what each costs.
GRAPH_FORMS = {
    "full": "nothing",
    "no-casts": "products may be summed in FP16, which is less accurate",
    "no-slice": "products may be summed in FP16, and each pass is slower, since it reads the whole cache",
}
