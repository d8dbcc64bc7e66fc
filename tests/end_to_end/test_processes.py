"""What is run as a command: the examples and the benchmark."""

import gzip
import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import succeed

pytestmark = pytest.mark.slow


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


def test_the_sampling_example_goes_native_and_finds_the_same_posterior():
    output = succeed("examples/sampling.py")
    assert "native_kernel at sampling.py" in output
    plain, ours = (np.array(x.split(), float) for x in re.findall(r"  ([-\d. ]+)  in \d+", output))
    np.testing.assert_allclose(ours, plain, atol=0.15)
    assert min(ours[2:4]) > 2  # the petals tell the species apart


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
    assert re.search(r"mnist_mlp .*\| +\de(\+00|-0[5-9]) \|", output)
    assert "mnist_mlp/grad_cost" in output
    assert "Call overhead" in output


def test_gpt2_generates_the_same_tokens_and_learns(tmp_path):
    """On a small model with random weights, in the files that Hugging Face's have."""
    random, width = np.random.default_rng(0), 32
    layers = {"ln_1": (), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "ln_2": ()}
    layers |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    shapes = {"wte.weight": (5000, width), "wpe.weight": (32, width)}
    for name, sizes in {"ln_f": (), **{f"h.0.{x}": each for x, each in layers.items()}}.items():
        shape = [width * each for each in sizes or (1,)]
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {name: random.standard_normal(x, np.float32) / 2 for name, x in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(5000)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"n_head": 2, "n_layer": 1, "n_positions": 32, "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **config}))
    output = succeed("examples/gpt2.py", f"--model={tmp_path}", "--window=32", "--prompt=3 1 4 15")
    assert "slice_first at gpt2.py" in output
    assert "The same tokens" in output
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first
