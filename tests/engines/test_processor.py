"""Processors have different names, so that one's calibration is not used on another."""

import pytest

from blockdraft.engines import processor, threads

X86 = "processor\t: 0\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\npower management:\n\n"
ARM = "processor\t: 0\nmodel name\t: ARMv8 Processor rev 1 (v8l)\nCPU implementer\t: {}\nCPU part\t: {}\n\n"


@pytest.mark.parametrize(
    ("cpuinfo", "name"),
    [
        (X86 * 2, "AMD EPYC (family 25, model 1)"),  # Stored calibrations have this form.
        (ARM.format("0x41", "0xd0c") * 2, "Arm (implementer 0x41, part 0xd0c)"),
        (ARM.format("0x41", "0xd40"), "Arm (implementer 0x41, part 0xd40)"),
        (ARM.format("0x48", "0xd40"), "Arm (implementer 0x48, part 0xd40)"),
        (
            ARM.format("0x41", "0xd0b") + ARM.format("0x41", "0xd05"),
            "Arm (implementer 0x41, part 0xd05; implementer 0x41, part 0xd0b)",
        ),
    ],
)
def test_linux_names_the_kinds_of_core(tmp_path, monkeypatch, cpuinfo, name):
    monkeypatch.setattr("sys.platform", "linux")
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(cpuinfo)
    assert processor.cpu_name(tmp_path) == name


def test_a_mac_is_asked_for_its_chip_and_its_fast_cores(monkeypatch):
    settings = {
        "machdep.cpu.brand_string": "Apple M2",
        "hw.perflevel0.physicalcpu": "4",
        "hw.physicalcpu": "8",
    }
    monkeypatch.setattr("sys.platform", "darwin")
    for module in (processor, threads):
        monkeypatch.setattr(module, "sysctl", settings.get)
    assert processor.cpu_name() == "Apple M2"
    assert threads.available_threads() == 4
