"""vLLM's own server on a CPU, started by the script that users run."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import pytest
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.files import REPOSITORY
from tests.support.ranks import free_port

VENV = REPOSITORY / "build/vllm"
ENVIRONMENT = {
    "OPSD_VLLM_VENV": str(VENV),
    "PYTHONPATH": str(REPOSITORY),
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_CACHE_ROOT": str(VENV / "cache"),
}
OPTIONS = {
    "dtype": "float32",
    "max-model-len": "512",
    "max-num-seqs": "8",
    "kv-cache-memory-bytes": str(1 << 26),
    "worker-cls": "tests.support.vllm_cpu_worker.Worker",
    "distributed-executor-backend": "uni",
    "compilation-config": json.dumps({"custom_ops": ["none"]}, separators=(",", ":")),
    "kernel-config": json.dumps({"enable_jit_warmup": False}, separators=(",", ":")),
    "limit-mm-per-prompt": json.dumps({"image": 4, "video": 0}, separators=(",", ":")),
}
ARGUMENTS = ["--enforce-eager", "--skip-mm-profiling", *(f"--{name}={value}" for name, value in OPTIONS.items())]


def text_model(folder, seed=0):
    return checkpoints.text_model(
        folder, seed=seed, model_type="qwen3", hidden=128, head_dim=32, stop_ids=MANY_STOP_IDS, tie_word_embeddings=True
    )


def llava(folder, seed=0, **changes):
    """With its tower's weights named as in the published files, which is how vLLM wants them."""
    model = checkpoints.llava_onevision(folder, seed=seed, hidden=128, spread=0.1, stop_ids=MANY_STOP_IDS, **changes)
    weights = load_file(file := folder / "model.safetensors")
    nested = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights.items()}
    save_file(nested, file, {"format": "pt"})
    return model


@contextmanager
def vllm_server(model, log, arguments=ARGUMENTS, environment=ENVIRONMENT):
    """Gives its address. By default it runs on the CPU, from the environment that scripts/test.sh installs."""
    port = free_port()
    command = [REPOSITORY / "scripts/serve_vllm.sh", model, "--port", port, *arguments]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 400
        while not _is_up(f"http://127.0.0.1:{port}"):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"vLLM has not started:\n{log.read_text()[-6000:]}")
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_up(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    return False
