"""The driver is asked about each launch while the graph can still go to Inductor."""

from unittest import mock

import encoders
import pytest
import torch
from support import compiled, needs_cuda_build, ops_run
from torch import nn

from fusion_backend import building
from fusion_backend.pattern import Gpu, Kernel, Launch
from fusion_backend.runtime import driver

pytestmark = needs_cuda_build

HANDLE = 77


def launch(words=1):
    return Launch(Kernel("absent.cu", "absent"), (16,), 256, [0] * words, 1000)


@pytest.fixture
def cuda(monkeypatch):
    """The real bindings' types, and mocks for their calls: an H100 that has room for one cluster of 8."""
    from cuda.bindings import driver as cuda

    ok = cuda.CUresult.CUDA_SUCCESS
    results = {
        "cuDriverGetVersion": [12010],
        "cuCtxPushCurrent": [],
        "cuCtxPopCurrent": [cuda.CUcontext(1)],
        "cuModuleLoadData": [cuda.CUmodule(1)],
        "cuModuleGetFunction": [cuda.CUfunction(HANDLE)],
        "cuFuncGetAttribute": [8],
        "cuFuncSetAttribute": [],
        "cuOccupancyMaxActiveClusters": [1],
    }
    for name, values in results.items():
        monkeypatch.setattr(cuda, name, mock.create_autospec(lambda *_: None, return_value=(ok, *values)))
    monkeypatch.setattr(Gpu, "of", lambda index: Gpu(90, 132, 227 << 10))
    monkeypatch.setattr(driver, "primary_context", lambda device: 1)
    monkeypatch.setattr(driver, "compile_kernel", lambda kernel, architecture: b"")
    monkeypatch.setattr(driver, "load_kernel", driver.load_kernel.__wrapped__)
    yield cuda
    assert cuda.cuCtxPushCurrent.call_count == cuda.cuCtxPopCurrent.call_count


def test_parameters_over_4_kb_need_r530(cuda):
    driver.require_launch(launch(513), 0)
    cuda.cuDriverGetVersion.return_value = cuda.CUresult.CUDA_SUCCESS, 12000
    driver.require_launch(launch(512), 0)
    with pytest.raises(driver.DriverError, match="R530"):
        driver.require_launch(launch(513), 0)


def test_the_driver_is_told_of_the_launch(cuda):
    driver.require_launch(launch(), 0)
    function, x = cuda.cuOccupancyMaxActiveClusters.call_args.args
    assert (int(function), x.sharedMemBytes, x.numAttrs) == (HANDLE, 1000, 0)
    assert (x.gridDimX, x.gridDimY, x.gridDimZ, x.blockDimX, x.blockDimY, x.blockDimZ) == (16, 1, 1, 256, 1, 1)


@pytest.mark.parametrize(("status", "count"), [("CUDA_SUCCESS", 0), ("CUDA_ERROR_INVALID_CLUSTER_SIZE", None)])
def test_a_cluster_without_room_is_refused(cuda, status, count):
    cuda.cuOccupancyMaxActiveClusters.return_value = getattr(cuda.CUresult, status), count
    with pytest.raises(driver.DriverError, match="cuda:0 has no room"):
        driver.require_launch(launch(), 0)


def test_a_kernel_without_clusters_needs_no_room_for_them(cuda):
    cuda.cuFuncGetAttribute.return_value = cuda.CUresult.CUDA_SUCCESS, 0
    driver.require_launch(launch(), 0)
    assert cuda.cuModuleLoadData.called and not cuda.cuOccupancyMaxActiveClusters.called


def test_a_kernel_that_does_not_load_is_refused(cuda):
    cuda.cuModuleLoadData.return_value = cuda.CUresult.CUDA_ERROR_INVALID_IMAGE, None
    with pytest.raises(driver.DriverError, match="CUDA_ERROR_INVALID_IMAGE"):
        driver.require_launch(launch(), 0)


def test_another_driver_or_gpu_is_asked_anew(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    keys = [building._machine(torch.device("cuda", 0))]
    cuda.cuDriverGetVersion.return_value = cuda.CUresult.CUDA_SUCCESS, 12000
    keys.append(building._machine(torch.device("cuda", 0)))
    monkeypatch.setattr(Gpu, "of", lambda index: Gpu(90, 16, 227 << 10))
    keys.append(building._machine(torch.device("cuda", 0)))
    assert len(set(keys)) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, 4096])
def test_the_real_driver_counts_the_encoders_clusters(batch):
    torch.cuda.init()
    assert driver.version() >= 12000
    for each in encoders.planned_launches(Gpu.of(0), encoders.Encoder((batch, 16, 128), 8, 256, device="meta").fused):
        driver.require_launch(each, 0)
        count = driver.active_clusters(driver.load_kernel(each.kernel, 0), each, 0)
        assert count >= 1 if "__cluster_dims__" in each.kernel.config else count is None


@pytest.mark.gpu
@pytest.mark.parametrize("room", [True, False])
def test_an_encoder_layer_is_fused_only_if_its_cluster_has_room(room, monkeypatch, recwarn):
    if Gpu.of(0).architecture < 90:
        pytest.skip("needs clusters")
    if not room:
        from cuda.bindings import driver as cuda

        monkeypatch.setattr(cuda, "cuOccupancyMaxActiveClusters", lambda *_: (cuda.CUresult.CUDA_SUCCESS, 0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "a small slice")
    model = nn.TransformerEncoderLayer(64, 8, 128, 0.0, batch_first=True).cuda()
    run, x = compiled(model, {}), torch.randn(3, 16, 64, device="cuda")
    torch.testing.assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)  # the sums have another order
    assert ("fusion::attention_encoder_forward" in ops_run(lambda: run(x))) == room
    assert sum("has no room" in str(each.message) for each in recwarn) == (not room)
