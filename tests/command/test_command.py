"""The `tracer` command, on scripts that know nothing of it."""

import re

import numpy as np
import pytest
from absl.testing import flagsaver

import tracer
from tests.support import run_python
from tracer.command import main, usage

TRAIN = """
import os
import sys

os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import sharding

flags.DEFINE_string("report", "", "It has the name of one of tracer's.")


@jax.jit
def new_table():
    return jnp.ones((8192, 32))


@jax.jit(donate_argnums=0)
def step(table, ids):
    return table - jax.grad(lambda t: (t[ids] ** 2).sum())(table) / 4


@eqx.filter_jit
def softplus(x):
    jax.debug.print("printed")
    return jnp.log(1 + jnp.exp(x))


def main(_):
    table = new_table()
    for size in (1024, 1024, 512):
        table = step(table, np.arange(size))
    softplus(table[0])
    print(sys.argv, flags.FLAGS.report, sharding.MINE, jax.config.jax_default_matmul_precision)
    print(table[0, 0], table.sharding.num_devices)
    return 3


if __name__ == "__main__":
    app.run(main)
"""
SPLIT = ("--spmd_partition=table=model", "--spmd_partition=ids=data+model")


@pytest.fixture
def command(tmp_path):
    (tmp_path / "sharding.py").write_text("MINE = 'mine'")

    def run(*words, script=TRAIN):
        (tmp_path / "train.py").write_text(script)
        return run_python("-m", "tracer", *words, cwd=tmp_path)

    return run


def test_run_leaves_the_script_as_it_is_and_tells_what_it_did(command, tmp_path):
    done = command("run", "--verify", "--report=out.html", "train.py", "--report=own")
    assert done.stdout == "printed\n['train.py', '--report=own'] own mine highest\n0.125 1\n"
    assert done.returncode == 3
    for each in (done.stderr, (tmp_path / "out.html").read_text()):
        assert re.search("sparse_update.*train.py:24.*log_one_plus_exp", each, re.DOTALL)
        assert "the shape of ids changed from (1024,) to (512,)" in each
        assert each.count("Verified: its first call agrees") == 3


@pytest.mark.slow
def test_run_takes_the_spmd_flags(command):
    done = command("run", "--spmd_config=cpu_8", *SPLIT, "--numerics=strict", "train.py")
    assert done.stdout.endswith("0.125 8\n"), done.stderr
    assert "Sites on the mesh data=2,model=4" in done.stderr
    assert "softplus on cpu, strict: 0 rewritten" in done.stderr


def test_run_reaches_nnx(command):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    script = """
import jax.numpy as jnp
from flax import nnx

@nnx.jit
def step(norm, x):
    return jnp.log(1 + jnp.exp(norm(x)))

norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
step(norm, jnp.ones((4, 1)))
print(norm.mean[0])
"""
    done = command("run", "--verify", "train.py", script=script)
    assert done.stdout == "0.5\n", done.stderr
    assert re.search("log_one_plus_exp at train.py:7.*Verified", done.stderr, re.DOTALL)


def test_verify_fails_on_a_wrong_rule_and_repeats_no_effect(command):
    script = """
import jax, tracer
from jax.experimental import io_callback

jax.jit(lambda x: io_callback(print, None, x))(7)
for n in range(5):
    jax.jit(lambda x: x + n).lower(jax.ShapeDtypeStruct((), int))
wrong = tracer.rewrite(tracer.op("sin", tracer.var("x")), name="wrong")(lambda x: x)
tracer.compile(jax.numpy.sin, extra_rewrites=[wrong])(1.0)
"""
    done = command("run", "--verify", "train.py", script=script)
    assert (done.returncode, done.stdout) == (1, "7\n")
    assert "Not verified: running it again would repeat its side effects" in done.stderr
    assert "train.py:7 made 5 such functions" in done.stderr
    assert re.search("DISAGREES with jax.jit.*\nThe rewrite at fault is wrong", done.stderr)
    assert "script.py" not in done.stderr


def test_run_goes_unnoticed(command, tmp_path):
    (tmp_path / "statistics.py").write_text("MINE = 'mine'")
    script = """
import pickle, sys, threading, time, warnings
import jax, tracer.jit.files, numpy as np, statistics, tracer

warnings.simplefilter("error")
draws = iter(range(9))
step = jax.jit(lambda x: x.sum() * 2 + next(draws))
print(*(step(np.ones(n)) for n in range(5)), jax.grad(jax.jit(lambda x: x * x))(3.0))
print(statistics.MINE, tracer.jit.files.write_atomically is tracer.jit.caching.write_atomically)
print(pickle.loads(pickle.dumps(jax.jit)) is jax.jit, __builtins__.len("ab"))

def late():
    time.sleep(0.2)
    jax.jit(jax.numpy.negative)(1)
    sys.stdout.close()

threading.Thread(target=late).start()
"""
    done = command("run", "--verify", "train.py", script=script)
    assert done.stdout == "0.0 3.0 6.0 9.0 12.0 6.0\nmine True\nTrue 2\n", done.stderr
    assert done.returncode == 0
    assert re.search("compiled 5 times.*tracer: negative on cpu", done.stderr, re.DOTALL)
    assert "No full report" not in done.stderr


@pytest.mark.slow
def test_export_finds_the_step(command, tmp_path):
    done = command("export", "--platforms=cpu,tpu", "--batch=ids", "--output=step", "train.py")
    assert done.stdout.startswith("step, exported with jax"), done.stderr
    step = tracer.load(tmp_path / "step")
    assert step.platforms == ("cpu", "tpu")
    assert step(np.ones((8192, 32)), np.array([1]))[:3, 0].tolist() == [1, 0.5, 1]

    done = command(
        "export",
        "--function=stpe",
        "--stablehlo=x",
        "train.py",
        script=TRAIN.replace("return 3", ""),
    )
    assert done.returncode == 1
    assert "no compiled function named stpe. It called: new_table, step, softplus." in done.stderr


def test_export_names_custom_calls(command):
    script = "import jax, numpy\njax.jit(lambda a: jax.numpy.linalg.cholesky(a))(numpy.eye(2))"
    done = command("export", "--output=step", "train.py", script=script)
    assert "custom calls outside StableHLO's promise: lapack_spotrf_ffi" in done.stdout, done.stderr


@pytest.mark.slow
def test_plan_needs_no_hardware(command):
    done = command("plan", "--spmd_config=tpu_v4", "--devices=16", *SPLIT, "train.py")
    assert done.stdout.startswith("step on tpu"), done.stderr
    assert "Sites on the mesh data=4,model=4" in done.stdout
    assert re.search(r"gather at train.py:24: \w+.*each device receives", done.stdout, re.DOTALL)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.py", "Did you mean: tracer run train.py"),
        ("run", "which script?"),
        ("run --verfy train.py", "Did you mean: verify"),
        ("run absent.py", "cannot read absent.py: No such file"),
        ("run --report=nowhere/r.html train.py", "cannot write a file there"),
        ("run --report train.py other.py", "would overwrite source code"),
        ("run --disable_rewrites=sparse_updat train.py", "Did you mean 'sparse_update'"),
        ("export train.py", "export needs --output"),
        ("export --output=x --platforms=gpu train.py", "There is no platform 'gpu'"),
        ("plan --platform=tpu train.py", "plan needs a mesh"),
        ("check train.py", "check takes no script"),
        ("check --only=(", "not a regular expression"),
        ("plan --spmd_config=tpu_v4 --devices=6 train.py", "needs a multiple of 4"),
        ("plan --spmd_mesh=x=4096 train.py", "the limit is 1024"),
    ],
)
def test_mistakes(words, message, capsys, monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["tracer", *words.split()])
    for name in ("compile", "install"):  # the command replaces these for good, and JAX's names
        monkeypatch.setattr(tracer, name, getattr(tracer, name))
    request.addfinalizer(tracer.uninstall)
    with flagsaver.flagsaver(), pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", ["--help", "run --help", "export -h", "help plan", "check -h"])
def test_the_examples_in_the_help_parse(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        usage.parse(words.split())
    examples = re.findall(r"^  tracer (.*)", capsys.readouterr().out, re.MULTILINE)
    assert examples
    for each in examples:
        with flagsaver.flagsaver():
            request = usage.parse(each.split())
            assert request.command == "check" or request.argv[0].endswith((".py", "-m"))


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        usage.parse(["--version"])
    assert re.fullmatch(r"tracer .+, on jax \d\S+\n", capsys.readouterr().out)


PACKAGE = """
import sys
import jax
import jax.numpy as jnp

print(__name__, __package__, sys.argv[1:], sys.argv[0].endswith("__main__.py"))
smoothed, _ = jax.lax.scan(lambda a, b: (jnp.tanh(a + b), None), jnp.zeros(4), jnp.ones((500, 4)))
print(jax.grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0))(-1.0))
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", [["-m", "train"], ["train"]], ids=["module", "folder"])
def test_run_starts_a_package_as_python_does(start, tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / "__main__.py").write_text(PACKAGE)
    words = [*start, "-m", "--verify"]
    plain = run_python(*words, cwd=tmp_path)
    flags = ["--grad", "--profile", "--report", "report.html"]
    ours = run_python("-m", "tracer", "run", *flags, *words, cwd=tmp_path)
    assert ours.stdout == plain.stdout.replace("nan", "0.0") != plain.stdout
    assert "tracer: scan(<lambda>): A call takes" in ours.stderr
    assert "Where the time goes" in (tmp_path / "report.html").read_text("utf-8")


OUTSIDE = """
import jax
import jax.numpy as jnp

@jax.jit
def first_row(x):
    return (x @ x)[0].sum()

print(jax.grad(first_row)(jnp.ones((256, 256)))[0, 0])
print(jax.pmap(lambda x: (x @ x)[0, 0])(jnp.ones((1, 256, 256))))
"""


@pytest.mark.slow
def test_run_optimises_a_bare_gradient_and_says_what_it_cannot_verify(command):
    done = command("run", "--grad", "--verify", "train.py", script=OUTSIDE)
    assert done.stdout.split() == ["257.0", "[256.]"]
    assert re.search(r"jvp\(first_row\) on cpu, relaxed: [1-9]", done.stderr)
    assert done.stderr.count("Not verified: it ran only inside a pmap") == 1


@pytest.mark.slow
def test_run_says_that_a_function_raised(command):
    done = command("run", "train.py", script="import jax\njax.jit(lambda x: x @ x)(1.0)")
    assert "It raised before it was compiled. ValueError" in done.stderr
    assert "called no function" not in done.stderr
