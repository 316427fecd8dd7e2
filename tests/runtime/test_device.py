import logging

import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import CPU, Session, choose_device, cudart, diagnose, diagnosis
from tests.runtime.graphs import ADD


@pytest.fixture
def machine(monkeypatch):
    """Pretend that these wheels and this many GPUs (None: no driver) are installed."""

    def install(*wheels, gpus=None, version="1.26.0"):
        def count():
            if gpus is None:
                raise OSError
            return gpus

        monkeypatch.setattr(diagnosis, "installed_wheels", lambda: dict.fromkeys(wheels, "1"))
        monkeypatch.setattr(diagnosis, "has_cuda_provider", lambda: "gpu" in wheels[-1])
        monkeypatch.setattr(cudart, "device_count", count)
        monkeypatch.setattr(diagnosis.ort, "__version__", version)
        monkeypatch.setattr(diagnosis, "_provider_problem", lambda: None)
        diagnosis.cuda_problem.cache_clear()

    yield install
    diagnosis.cuda_problem.cache_clear()


@pytest.mark.parametrize(
    ("wheels", "gpus", "cause"),
    [
        (["onnxruntime"], 1, "has no CUDA provider.*pip install 'onnxruntime-gpu"),
        (["onnxruntime-gpu", "onnxruntime"], 1, "installed together.*pip install onnxruntime-gpu"),
        (["onnxruntime-gpu"], None, "driver .* was not found"),
        (["onnxruntime-gpu"], 0, "reports no GPU"),
    ],
)
def test_missing_cuda_is_an_error_that_names_the_cause(wheels, gpus, cause, machine, caplog):
    machine(*wheels, gpus=gpus)
    for request in ({"device": "cuda"}, {"providers": ["CUDAExecutionProvider"]}):
        with pytest.raises(OrtgradError, match=cause):
            choose_device(**request)
    with caplog.at_level(logging.INFO, "ortgrad"):
        assert choose_device("auto") == CPU
    assert "Running on the CPU" in caplog.text
    assert diagnose().cuda_devices == 0
    assert len(diagnose().problems) == len(wheels) - 1


@pytest.mark.parametrize("version", ["1.19.2", "1.25.1"])
def test_a_gpu_wheel_that_cannot_train_is_refused_with_the_remedy(version, machine, caplog):
    machine("onnxruntime-gpu", gpus=1, version=version)
    remedy = rf"{version} is too old.*==1\.26\.\*' for CUDA 12.*CUDA 13"
    with pytest.raises(OrtgradError, match=remedy):
        choose_device("cuda")
    assert choose_device("auto") == CPU
    assert "too old" in caplog.text
    assert diagnose().problems == [diagnose().cuda_problem]
    machine("onnxruntime", version=version)
    assert diagnose().problems == []


def test_cuda_devices_are_counted_and_configured(machine):
    machine("onnxruntime-gpu", gpus=2)
    assert str(choose_device("auto")) == "cuda:0"
    device = choose_device("cuda:1", tf32=False)
    assert (device.index, device.providers) == (1, {"CUDAExecutionProvider": {"use_tf32": 0}})
    second = [("CUDAExecutionProvider", {"device_id": "1"})]
    assert str(choose_device(providers=second)) == "cuda:1"
    with pytest.raises(OrtgradError, match="contradicts"):
        choose_device("cuda:0", providers=second)
    with pytest.raises(OrtgradError, match="no cuda:2"):
        choose_device("cuda:2")


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"device": "gpu"}, "Unknown device"),
        ({"device": "cuda:-1"}, "Unknown device"),
        ({"providers": ["Abacus"]}, 'no provider "Abacus".*CPUExecutionProvider'),
        ({"device": "cuda", "providers": ["CPUExecutionProvider"]}, "contradicts"),
    ],
)
def test_bad_requests_are_refused(request_, message):
    with pytest.raises(OrtgradError, match=message):
        choose_device(**request_)


def test_providers_pass_through():
    device = choose_device(providers=[("CPUExecutionProvider", {})])
    assert Session(ADD, device, threads=1).native.get_providers() == ["CPUExecutionProvider"]


def test_a_wheel_in_another_folder_is_no_clash(tmp_path, monkeypatch):
    (info := tmp_path / "onnxruntime_gpu-1.26.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "0.1" not in diagnosis.installed_wheels().values()


def test_the_diagnosis_finds_the_wheel_and_mentions_telemetry(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    found = diagnose()
    versions = [version.split("+")[0] for version in found.wheels.values()]
    assert versions == [found.version]
    assert found.problems == found.notes == []
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    assert "may send telemetry" in diagnose().notes[0]
