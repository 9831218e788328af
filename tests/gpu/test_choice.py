"""The choice of a device, on made-up machines: a stand-in for NVIDIA's driver, and a mocked torch.cuda."""

import contextlib
import logging
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from loadstone.backends import cards
from loadstone.backends.cards import Card, find_cards
from loadstone.backends.choice import choose_device, usable_gpus
from loadstone.backends.torch import opening
from loadstone.errors import SettingsError
from tests.gpu.hardware import DEVICE, ON_GPU

# STAND_IN is the status of cuInit, the driver's version, and each card's capability.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
static int said[8], count;
int cuInit(unsigned flags) {
  count = sscanf(getenv("STAND_IN"), "%d %d %d %d %d", said, said + 1, said + 2, said + 3, said + 4) - 2;
  return said[0];
}
int cuDriverGetVersion(int *version) { *version = said[1]; return 0; }
int cuDeviceGetCount(int *out) { *out = count; return 0; }
int cuDeviceGet(int *handle, int index) { *handle = index + 2; return 0; }
int cuDeviceGetName(char *name, int size, int handle) { snprintf(name, size, "Card %d", said[handle]); return 0; }
int cuDeviceGetAttribute(int *out, int which, int handle) {
  *out = which == 75 ? said[handle] / 10 : said[handle] % 10;
  return which != 75 && which != 76;
}
int cuGetErrorString(int status, const char **text) { *text = "driver mismatch"; return 0; }
"""
BUILDS = {
    "12.6": ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
    "13.0": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    "hip": ["gfx90a", "gfx942", "gfx1030", "gfx1100"],
    None: [],
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=DRIVER, text=True, check=True)
    return path


@pytest.fixture
def machine(library, monkeypatch, tmp_path, caplog):
    """Cards are NVIDIA's capabilities, or AMD's targets. Gives the places on which kernels were tried."""
    caplog.set_level(logging.INFO, "loadstone")
    for name in ("LOADSTONE_GPU_KERNELS", *cards._AMD_MASKS):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cards, "_CUDA_LIBRARY", str(library))
    monkeypatch.setattr(cards, "_AMD_DEVICE", tmp_path / "kfd")
    monkeypatch.setattr(cards, "_AMD_NODES", tmp_path)

    def machine(*kinds, build="13.0", driver=13000, status=0, kernel=None, triton=None):
        nvidia, amd = ([kind for kind in kinds if isinstance(kind, sort)] for sort in (int, str))
        monkeypatch.setenv("STAND_IN", " ".join(map(str, [status if nvidia else 100, driver, *nvidia])))
        for node, target in enumerate(["gfx000", *amd]):
            (tmp_path / "kfd").touch()
            (tmp_path / str(node)).mkdir()
            version = int(target[3:-2]) * 10000 + int(target[-2], 16) * 100 + int(target[-1], 16)
            (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
        seen = [SimpleNamespace(name=f"Card {kind}", major=kind // 10, minor=kind % 10) for kind in nvidia]
        if build == "hip":
            seen = [SimpleNamespace(name="Radeon", major=11, minor=0, gcnArchName=f"{kind}:xnack-") for kind in amd]
        tried = []

        def is_available():
            if is_too_new := build == "13.0" and driver < 13000:
                warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
            return bool(build and seen and not (is_too_new or status))

        def try_kernels(place, dtype):
            tried.append(str(place))
            if kernel and place.type == "cuda":
                raise kernel

        def run_trial(place):
            if triton:
                raise triton

        monkeypatch.setattr(torch.version, "cuda", None if build == "hip" else build)
        monkeypatch.setattr(torch.version, "hip", "7.2" if build == "hip" else None)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", seen.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", seen.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: BUILDS[build])
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(opening, "_try_kernels", try_kernels)
        monkeypatch.setattr("loadstone.backends.torch.triton.trial.run_trial", run_trial)
        return tried

    return machine


def chosen(backend="auto", device="auto", dtype="auto", gpu_layers=None):
    found = choose_device(backend, device, dtype, gpu_layers)
    return found and f"{found.place} {str(found.dtype).removeprefix('torch.')} {found.flavour}"


def without_torch(library, stand_in, blocked):
    code = f"""import sys
sys.modules.update(dict.fromkeys({blocked}))
from loadstone.backends.choice import choose_device
assert choose_device("auto", "auto", "auto") is None and not sys.modules.get("torch")"""
    env = os.environ | {"LD_LIBRARY_PATH": str(library.parent), "STAND_IN": stand_in, "HIP_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True).stderr


def test_without_a_gpu_torch_is_not_imported_and_nothing_is_said(library):
    assert without_torch(library, "100 13000", []) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="The stand-in is found by LD_LIBRARY_PATH")
def test_without_torch_the_log_names_the_card_and_its_build(library):
    said = without_torch(library, "0 13000 61", ["torch"])
    assert said.startswith("The model runs on the CPU. Card 61 needs torch, but torch is not installed.")
    assert said.endswith(
        f"uv pip install --python {sys.executable} --reinstall-package torch torch --torch-backend=cu126\n"
    )


@pytest.mark.parametrize(("driver", "fix"), [(13000, "pip install 'loadstone[gpu]'"), (12080, "--torch-backend=cu126")])
def test_without_torch_the_extra_is_advised_where_its_build_runs(machine, monkeypatch, caplog, driver, fix):
    machine(90, driver=driver)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert chosen() is None
    assert caplog.messages[0].endswith(fix)


def test_the_drivers_tell_the_cards(machine):
    machine(61, 120, driver=12080)
    assert find_cards() == [Card("Card 61", 61, 12080), Card("Card 120", 120, 12080)]


def test_amds_cards_are_found_but_not_a_processors_graphics_or_hidden_ones(machine, monkeypatch):
    machine("gfx90c", "gfx90a", "gfx1100")
    assert find_cards() == [Card("AMD gfx90a"), Card("AMD gfx1100")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_cards() == []


@pytest.mark.parametrize(
    ("card", "build", "expected", "said"),
    [
        (90, "13.0", "cuda:0 bfloat16 triton", ""),
        (89, "12.6", "cuda:0 bfloat16 triton", ""),
        (130, "13.0", "cuda:0 bfloat16 triton", ""),
        (75, "13.0", "cuda:0 float16 plain", "it is sm_75 and Triton needs sm_80"),
        (61, "12.6", "cuda:0 float16 plain", "it is sm_61"),
        ("gfx942", "hip", "cuda:0 bfloat16 plain", "NVIDIA's cards"),
        ("gfx1030", "hip", "cuda:0 float16 plain", "NVIDIA's cards"),
    ],
)
def test_a_gpu_is_chosen_once_a_kernel_has_run(machine, caplog, card, build, expected, said):
    tried = machine(card, build=build)
    assert (chosen(), tried) == (expected, ["cuda:0"])
    assert said in caplog.text if said else not caplog.text


@pytest.mark.parametrize(
    ("card", "options", "cause", "fix"),
    [
        (61, {}, "is sm_61, but torch", "backend=cu126"),
        (70, {}, "built only for sm_75", "backend=cu126"),
        (120, {"build": "12.6"}, "is sm_120", "backend=cu130"),
        (120, {"build": "12.6", "driver": 12080}, "is sm_120", "backend=cu128"),
        (37, {"build": "12.6", "driver": 12000}, "is sm_37", "No build"),
        (86, {"build": None}, "built without CUDA", "backend=cu130"),
        (86, {"build": "hip"}, "built without CUDA", "backend=cu130"),
        (86, {"driver": 12040}, "a driver for CUDA 13.0, where this one is for 12.4", "backend=cu126"),
        (86, {"driver": 11080}, "is for 11.8", "Update NVIDIA's driver"),
        (86, {"status": 803}, "error 803 (driver mismatch)", "nvidia-smi"),
        (86, {"kernel": RuntimeError("CUDA error: unknown\nMore")}, "(cuda:0): CUDA error: unknown. ", "backend=cu130"),
        (86, {"kernel": torch.OutOfMemoryError("CUDA out of memory.")}, "out of memory. ", "Stop the programs"),
        ("gfx1100", {}, "built without ROCm", "backend=auto"),
        ("gfx906", {"build": "hip"}, "is gfx906", "choose ROCm"),
    ],
)
def test_an_unusable_gpu_gives_the_cpu_or_an_error_with_cause_and_fix(machine, caplog, card, options, cause, fix):
    machine(card, **options)
    with warnings.catch_warnings(action="error"):
        assert chosen() is None
    (said,) = caplog.messages
    assert said.startswith("The model runs on the CPU. ")
    assert chosen("torch") == "cpu float32 plain"
    assert usable_gpus("auto") == []
    with pytest.raises(SettingsError, match="device is cuda, which cannot be used") as refused:
        chosen(device="cuda")
    assert all(words in text for words in (cause, fix) for text in (said, str(refused.value)))


def test_of_several_gpus_the_first_usable_one_is_taken_and_no_later_one_is_touched(machine, caplog):
    tried = machine(61, 75, 90)
    assert (chosen(), tried) == ("cuda:1 float16 plain", ["cuda:1"])
    assert "A GPU is left out. Card 61 (cuda:0) is sm_61" in caplog.text
    assert chosen(device="GPU") == "cuda:1 float16 plain"
    assert chosen(device=" ROCm: 2 ", dtype="half") == "cuda:2 float16 triton"
    assert [device.name for device in usable_gpus("auto")] == ["Card 75", "Card 90"]
    for device, message in [("cuda:0", "is sm_61"), ("cuda:3", "last GPU that torch sees is cuda:2")]:
        with pytest.raises(SettingsError, match=message):
            chosen(device=device)


def test_the_cpu_is_used_when_asked_for_beside_a_gpu(machine, caplog):
    tried = machine(90)
    assert [chosen("native"), chosen(device="CPU"), chosen(gpu_layers=0), tried] == [None, None, None, []]
    assert chosen("torch", "cpu", "float16") == "cpu float16 plain"
    assert not caplog.text
    assert chosen(device="cuda", gpu_layers=0) is None
    assert "device has no effect: gpu_layers is 0" in caplog.text


def test_mps_is_used_only_when_asked_for(machine, monkeypatch):
    tried = machine()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [chosen(), chosen(device="mps"), tried] == [None, "mps float16 plain", ["mps"]]


@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [
        ("native", "cuda", "only on the CPU"),
        ("auto", "tpu", "must be"),
        ("auto", "mps", "Mac"),
        ("torch", "gpu", "No GPU"),
    ],
)
def test_refusals(machine, monkeypatch, backend, device, message):
    machine()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(SettingsError, match=message):
        chosen(backend, device)


def test_the_torch_back_end_without_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SettingsError, match=r"backend is torch.*torch is not installed.*'loadstone\[gpu\]'"):
        chosen("torch", "cpu")


def test_bfloat16_on_a_card_without_it_is_logged(machine, caplog):
    machine(61, build="12.6")
    assert [chosen(dtype=name) for name in ("bfloat16", "float")] == ["cuda:0 float16 plain", "cuda:0 float32 plain"]
    assert caplog.text.count("dtype is bfloat16, which Card 61 (cuda:0) lacks") == 1


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch: patch.setitem(sys.modules, "triton", None), "Triton cannot be imported"),
        (lambda patch: patch.setattr("triton.__version__", "3.4.0+git1"), "older than 3.6"),
        (lambda patch: patch.setenv("CC", "no-such-cc"), "needs a C compiler"),
        (lambda patch: patch.setattr("sysconfig.get_config_var", lambda name: "/nowhere"), "needs Python.h"),
        (lambda patch: None, "a small Triton kernel fails: no ptxas."),
    ],
)
def test_where_triton_fails_plain_torch_runs_unless_it_is_forced(machine, monkeypatch, caplog, spoil, reason):
    machine(90, triton=OSError("no ptxas"))
    spoil(monkeypatch)
    assert chosen() == "cuda:0 bfloat16 plain"
    assert reason in caplog.text
    monkeypatch.setenv("LOADSTONE_GPU_KERNELS", "triton")
    with pytest.raises(SettingsError, match=reason):
        chosen()


def test_the_variable_forces_plain_torch_and_takes_no_other_word(machine, monkeypatch):
    machine(90)
    monkeypatch.setenv("LOADSTONE_GPU_KERNELS", "torch")
    assert chosen() == "cuda:0 bfloat16 plain"
    monkeypatch.setenv("LOADSTONE_GPU_KERNELS", "cuda")
    with pytest.raises(SettingsError, match="must be torch or triton"):
        chosen()


def test_the_real_kernels_run_on_the_real_device(place, dtype, monkeypatch):
    monkeypatch.setenv("LOADSTONE_GPU_KERNELS", "triton")
    device = choose_device("torch", DEVICE, str(dtype).removeprefix("torch."))
    assert (device.place.type, device.dtype, device.flavour) == (place.type, dtype, "triton")
    assert (choose_device("auto", "auto", "auto") is not None) == ON_GPU


def test_a_wrong_product_makes_a_device_unusable(monkeypatch):
    right = torch.Tensor.__matmul__
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: right(a, b) + a.is_floating_point())
    with pytest.raises(SettingsError, match="its result is wrong"):
        chosen("torch", "cpu")
