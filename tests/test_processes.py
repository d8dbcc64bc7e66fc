"""What is run as a command: the example, the benchmark, the docs' code, and eight devices."""

import gzip
import re

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.support import ROOT, run_python


def succeed(*args, **env):
    done = run_python(*args, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["strategies", "planning", "rewrites", "artifacts"])
def test_on_eight_devices(name):
    succeed("-m", "pytest", "-q", f"tests/eight_devices/{name}.py", JAX_NUM_CPU_DEVICES="8")


def test_the_example_learns():
    output = succeed("examples/digits.py", "--steps=600", JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    accuracies = [float(each) for each in re.findall(r"test accuracy ([\d.]+)%", output)]
    assert len(accuracies) == 2
    assert min(accuracies) >= 97
    assert "with jax.jit" in output
    assert "max_pool_gradient at digits.py" in output


def test_the_example_with_missing_values_fits():
    plain, ours, cleaned = re.findall(r"(\S+)  \w+.grad", succeed("examples/missing_values.py"))
    assert plain == "nan"
    assert float(ours) == pytest.approx(float(cleaned), abs=2e-4)
    assert float(ours) < 0.55


def idx(array):
    sizes = np.array(array.shape, ">u4").tobytes()
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


@pytest.fixture
def idx_folder(tmp_path):
    """The bundled digits, under the names that MNIST's files go by."""
    data = load_digits()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(idx(data.images[:1500] * 15))
    )
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(data.target[:1500]))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(data.images[1500:] * 15))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(data.target[1500:]))
    return tmp_path


def test_the_example_reads_idx_files(idx_folder):
    output = succeed("examples/digits.py", f"--data_dir={idx_folder}", "--model=mlp", "--steps=200")
    assert "1500 training and 297 test images" in output
    assert float(re.search(r"accuracy ([\d.]+)", output)[1]) > 85


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda raw: raw[:-9], "Cannot read"),
        ("train-labels-idx1-ubyte", lambda raw: raw[:-1], "should hold .1500. values"),
        ("train-labels-idx1-ubyte", lambda raw: b"<html>" + raw, "not an IDX file"),
        ("train-labels-idx1-ubyte", lambda raw: idx(np.zeros(3)), "1500 train images and 3 labels"),
        ("train-labels-idx1-ubyte", lambda raw: raw[:-1] + b"\x0a", "no digit"),
    ],
)
def test_damaged_idx_files(idx_folder, name, damage, message):
    from examples.digits import mnist

    (idx_folder / name).write_bytes(damage((idx_folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        mnist(idx_folder)


def test_the_benchmark_runs():
    output = succeed(
        "-m", "benchmarks", "--only=mlp$|mlp/grad_cost$|overhead", "--seconds=0", "--cold_starts=1"
    )
    assert re.search(r"mnist_mlp .*\| +0e\+00 \|", output)
    assert "mnist_mlp/grad_cost" in output
    assert "Call overhead" in output


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_print_what_they_show(page, tmp_path):
    """A page's Python blocks, saved as example.py, print its text blocks."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
    script = tmp_path / "example.py"
    script.write_text("".join(code for kind, code in blocks if kind == "python"))
    assert succeed(script) == "".join(text for kind, text in blocks if kind == "text")
