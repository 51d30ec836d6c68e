import pytest
import torch
import transformers

from blockdraft.export import export_bundle
from blockdraft.export.precision import sensitivity
from tests.tiny import save_checkpoint

# The family, the bits that its weights need, and sizes that fill no vector, panel or segment.
ODD = {
    "t5": (torch.bfloat16, {"d_model": 70, "d_kv": 21, "num_heads": 3, "d_ff": 201, "vocab_size": 1100}),
    "t5-1.1": (torch.float32, {"d_model": 130, "d_kv": 40, "num_heads": 2, "d_ff": 1024, "vocab_size": 4133}),
    "bart": (torch.float16, {"d_model": 68, "encoder_ffn_dim": 99, "decoder_ffn_dim": 33}),
}


@pytest.fixture(scope="session")
def odd(shared):
    """`odd(family)` is a bundle in FP32, and with every product in INT8."""

    def make(folder, family):
        dtype, sizes = ODD[family]
        checkpoint = save_checkpoint(folder / "checkpoint", family, config=sizes, repetition_penalty=1.3)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint)
        model.to(dtype).float().save_pretrained(checkpoint)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sensitivity, "TOLERANCE", 1e9)
            export_bundle(checkpoint, folder / "bundle", precision="fp32,int8")

    return lambda family: shared(lambda folder: make(folder, family), "odd", family) / "bundle"
