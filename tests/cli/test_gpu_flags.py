"""What our own and other engines' flags for GPUs translate to. Nothing is started."""

import pytest

from loadstone.backends.cards import Card
from loadstone.cli.engine_flags import engine_settings
from loadstone.cli.flags import parse
from loadstone.cli.run import RUN
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from tests.cli.test_programs import DISTSERVE, LAUNCHER, STARTS, launch, settings_of

VISIBLE = "CUDA_VISIBLE_DEVICES"
LLAMA, TGI, TGIS = "llama-server -m m", f"{LAUNCHER} --model-id m", f"MODEL_NAME=m {LAUNCHER}"
OURS = "--backend torch --device ROCm:1 --gpu-layers 3 --dtype float16 --cpu_offload_gb 80 --enforce-eager"
MEANT = {"backend": "torch", "device": "cuda:1", "gpu_layers": 3, "dtype": "float16"}
MEANT |= {"cpu_offload_gb": 80, "enforce_eager": True}


def test_run_takes_our_flags():
    assert engine_settings(parse(RUN, ["m", *OURS.split()])) == EngineSettings(model="m", **MEANT)


@pytest.mark.parametrize("start", STARTS)
def test_every_program_takes_our_flags_since_our_messages_advise_them(start):
    line = f"{start} {OURS} --gpu-memory-utilization 1"
    assert settings_of(line).items() >= (MEANT | {"gpu_memory_utilization": 1}).items()
    assert not [note for note in launch(line).notes if "no effect" in note]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("vllm serve m --device cpu", {"device": "cpu"}),
        ("vllm serve m --device-ids 2,3 -tp 2", {"device": "cuda", VISIBLE: "2,3"}),
        (f"{VISIBLE}=4,5,6 vllm serve m --device-ids 2", {"device": "cuda", VISIBLE: "6"}),
        (f"{VISIBLE}=4 vllm serve m --device-ids GPU-1a-2b", {VISIBLE: "GPU-1a-2b"}),
        ("aphrodite run m -gmu 0.5 --cpu_offload_gb 80", {"gpu_memory_utilization": 0.5, "cpu_offload_gb": 80}),
        (f"LLAMA_ARG_N_GPU_LAYERS=20 {LLAMA}", {"gpu_layers": 20, "device": "auto"}),
        (f"LLAMA_ARG_N_GPU_LAYERS=20 {LLAMA} -ngl all", {"gpu_layers": None}),
        (f"{LLAMA} -ngl -1 -mg 0", {"gpu_layers": None, "device": "auto"}),
        (f"{LLAMA} -ngl 0", {"gpu_layers": 0}),
        (f"{LLAMA} -dev none", {"device": "cpu"}),
        (f"{LLAMA} -mg 1", {"device": "cuda:1"}),
        (f"{LLAMA} -dev ROCm1", {"device": "cuda", VISIBLE: "1"}),
        (f"{LLAMA} -dev CUDA2,CUDA3 -mg 1 -pp 2", {"device": "cuda", VISIBLE: "3,2"}),
        (f"LLAMA_ARG_DEVICE=MTL0 {LLAMA}", {"device": "mps"}),
        ("cake run m --device 0 --dtype bf16", {"device": "auto", "dtype": "bfloat16"}),
        ("cake serve m --device 1 --no-cpu", {"device": "cuda:1"}),
        ("cake-cli --model m --cpu --device 1", {"device": "cpu"}),
        (f"{TGI} --cuda-memory-fraction 0.5 --cuda-graphs 0", {"gpu_memory_utilization": 0.5, "enforce_eager": True}),
        (f"CUDA_MEMORY_FRACTION=1.0 {TGI} --dtype b-float16", {"gpu_memory_utilization": 0.9, "dtype": "bfloat16"}),
        (f"CUDA_PROCESS_MEMORY_FRACTION=0.3 DTYPE_STR=float32 {TGIS}", {"gpu_memory_utilization": 0.3}),
        (f"DTYPE_STR=int8 {TGIS}", {"dtype": "auto", "quantization": "bitsandbytes"}),
    ],
)
def test_translation(line, expected):
    settings = settings_of(line)
    assert {key: settings[key] for key in expected} == expected
    assert (VISIBLE in settings, launch(line).notes) == (VISIBLE in expected, [])


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("vllm serve m --device-ids 0,1", "one is used. For all, add --pipeline-parallel-size 2"),
        (f"{LLAMA} -dev Vulkan1", "the first GPU that CUDA or ROCm runs is used"),
        (f"{LLAMA} -dev cuda:2 -mg 1", "-mg has no effect: -dev names the device"),
        (f"{LLAMA} -ngl 99 --cpu-moe", "--cpu-moe has no effect: the layers or experts that do not fit"),
        (f"CUDA_GRAPHS=1,2 {TGI}", "CUDA_GRAPHS has no effect"),
        (f"{DISTSERVE} --model m --prefill-workers 1 --gpu-mem-size-gb 80", "--gpu-mem-size-gb has no effect"),
    ],
)
def test_what_differs_is_said(line, note):
    (said,) = launch(line).notes
    assert note in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("vllm serve m --device tpu", "--device: device must be auto, cpu, cuda, cuda:N or mps"),
        ("vllm serve m --device cuda --backend native", "--device: device is cuda, but the native"),
        ("vllm serve m --device-ids 1,1", "--device-ids: needs different"),
        (f"{VISIBLE}=4,5 vllm serve m --device-ids 4", f"--device-ids counts from 0 among the 2 in {VISIBLE}"),
        (f"{LLAMA} -dev CUDA0 -mg 1", "-mg counts from 0 among the 1 in -dev"),
        (f"{LLAMA} -dev RPC0", "-dev: device must be"),
        (f"{LLAMA} -mg -3", "-mg: device must be"),
        (f"{LLAMA} -ngl -3", "-ngl: gpu_layers must be"),
        (f"{TGI} --cuda-memory-fraction 2", "--cuda-memory-fraction: gpu_memory_utilization must be"),
        ("cake run m --dtype f8", "--dtype: dtype must be"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(SettingsError, match=message):
        launch(line)


def test_sharded_makes_a_shard_of_each_gpu(monkeypatch):
    monkeypatch.setattr("loadstone.cli.programs.launcher.find_cards", lambda: [Card("A10", 86)] * 4)
    assert launch(f"{TGI} --sharded true").engine.tensor_parallel_size == 4
    assert launch(f"{TGI} --sharded true --num-shard 2").engine.tensor_parallel_size == 2
    assert launch(TGI).engine.tensor_parallel_size == 1
