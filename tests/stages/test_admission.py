import pytest

from cryobench.runtime.admission import HOST, Admission, Layout, Tenant, lay_out

GB = 10**9
GPUS = ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("wanted", "devices", "cores", "workers", "threads"),
    [
        ("auto", ["cpu"], 1, 1, 1),
        ("auto", ["cpu"], 2, 2, 1),
        ("auto", ["cpu"], 16, 4, 4),
        (3, ["cpu"], 2, 3, 1),
        ("auto", GPUS, 32, 8, 16),
        ("auto", GPUS, 1, 2, 1),
        ("auto", ["mps"], 8, 1, 8),
    ],
)
def test_layout(wanted, devices, cores, workers, threads):
    assert lay_out(wanted, devices, cores) == Layout(workers, tuple(devices), threads)


def test_a_second_waits_until_the_first_is_measured_and_fits():
    admission, first = Admission(Layout(4, ("cpu",), 1)), Tenant("vit", "cpu", {HOST: 8 * GB})
    assert admission.device_for("vit", [], {HOST: 0}) == "cpu"
    assert admission.device_for("vit", [first], {HOST: 99 * GB}) is None
    admission.measure(first)
    assert admission.device_for("vit", [first], {HOST: 9 * GB}) is None
    assert admission.device_for("vit", [first], {HOST: 10 * GB}) == "cpu"
    # One that has just started has yet to take its 8 GB.
    both = [first, Tenant("vit", "cpu", {HOST: GB})]
    assert admission.device_for("vit", both, {HOST: 17 * GB}) is None
    assert admission.device_for("unknown", both, {HOST: 18 * GB}) == "cpu"
    assert admission.device_for("vit", [first] * 4, {HOST: 999 * GB}) is None


def test_every_gpu_gets_one_before_any_gets_two():
    admission = Admission(Layout(8, tuple(GPUS), 1))
    large = Tenant("large", "cuda:0", {HOST: GB, "cuda:0": 30 * GB})
    small = Tenant("small", "cuda:1", {HOST: GB, "cuda:1": 2 * GB})
    assert admission.device_for("small", [large], {HOST: 64 * GB}) == "cuda:1"
    for tenant in large, small:
        admission.measure(tenant)
    free = {HOST: 64 * GB, "cuda:0": 10 * GB, "cuda:1": 38 * GB}
    assert admission.device_for("small", [large, small], free) == "cuda:0"
    assert admission.device_for("large", [large, small], free) == "cuda:1"
    assert admission.device_for("large", [large, small], free | {"cuda:1": 30 * GB}) is None


def test_the_peak_within_a_step_counts():
    admission, first = Admission(Layout(2, ("cpu",), 1)), Tenant("vit", "cpu")
    for used in 8 * GB, 2 * GB:
        first.note(HOST, used)
    admission.measure(first)
    assert admission.device_for("vit", [first], {HOST: 16 * GB}) is None
    assert admission.device_for("vit", [first], {HOST: 17 * GB}) == "cpu"
