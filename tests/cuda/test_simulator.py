"""The simulator must fail what hardware would only fail now and then."""

import numpy as np
import pytest

import firesteel as fs
from firesteel.runtime import native
from firesteel.runtime.cuda import driver
from tests.cuda import foreign, simulator

pytestmark = pytest.mark.heavy
ONES = np.ones(4, "f")


def race(device, buffer):
    streams = [foreign.Stream(device) for _ in range(2)]
    for stream in streams:
        stream.fill(buffer, ONES)
    for stream in streams:
        stream.read(buffer)


def reuse_a_source_early(device, buffer):
    source = ONES.copy()
    with device.gpu:
        device.gpu.copy(buffer.address, native.address_of(source), 16)
        source += 1
        device.gpu.wait()


def use_freed_memory(device, buffer):
    (other := foreign.Stream(device)).fill(buffer, ONES)
    address = fs.Buffer(4, "f", device).address
    other.read(fs.Buffer.at(address, [4], ONES.dtype, device))


def overrun(device, buffer):
    device.copy(buffer.address + 4, native.address_of(ONES), 16)


def wait_during_a_capture(device, buffer):
    with (stream := foreign.Stream(device)).capturing():
        driver.checked(device.gpu.api.cuStreamSynchronize(stream.own.handle))


def use_another_gpus_stream(device, buffer):
    stream = foreign.Stream(fs.Device("cuda:1"))
    with device.gpu, device.gpu.on(stream.own.handle):
        device.gpu.clear(buffer.address, 4)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (race, "races with"),
        (reuse_a_source_early, "had yet to read"),
        (use_freed_memory, "freed memory"),
        (overrun, "out of bounds"),
        (wait_during_a_capture, "during a capture"),
        (use_another_gpus_stream, "another GPU's"),
        (lambda device, _: device.gpu.wait(), "no context"),
    ],
)
def test_mistakes(mistake, complaint):
    with pytest.raises(AssertionError, match=complaint), simulator.simulated():
        mistake(device := fs.Device("cuda"), fs.Buffer(4, "f", device))


def test_work_that_nobody_waits_for_has_not_run():
    with simulator.simulated():
        buffer, stream = fs.Buffer(4, "f", "cuda"), foreign.Stream(fs.Device("cuda"))
        stream.fill(buffer, ONES)
        assert np.isnan(buffer.numpy()).all()


def test_an_old_driver(monkeypatch):
    monkeypatch.setattr(simulator.DRIVER, "version", 12040)
    with simulator.simulated(), pytest.raises(fs.DeviceError, match=r"CUDA 12\.4\. Upgrade"):
        fs.Device("cuda")
