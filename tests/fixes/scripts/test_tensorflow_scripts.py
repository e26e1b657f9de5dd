import json
import re
import sys

import pytest

TRAINING = """
import sys
import tensorflow as tf

rows = int(sys.argv[1])
w = tf.Variable(tf.random.stateless_normal((8, 4096), (0, 1)) / 20)

@tf.function(jit_compile=True)
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.reduce_logsumexp(x @ w, 1))
    w.assign_sub(tape.gradient(loss, w))
    return loss

@tf.function
def next_step(batches):
    return step(next(batches))

data = tf.data.Dataset.from_tensor_slices(tf.random.stateless_normal((rows, 8), (0, 2)))
batches = iter(data.repeat().batch(rows))
for _ in range(3):
    print("loss", float(next_step(batches)))
tf.train.Checkpoint(w=w).write("weights")
"""


@pytest.mark.slow
def test_a_script_is_planned_without_running_and_then_trains_alike_with_the_plan(cli, tmp_path, monkeypatch):
    def run(options, rows):
        result = cli("run", "--json", "-o", "out", *options.split(), "--", sys.executable, "train.py", rows)
        return result, json.loads(result.out), [float(loss) for loss in re.findall(r"^loss (\S+)", result.err, re.M)]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(TRAINING)
    _, plain, wanted = run("", 1024)
    saved = {path: path.read_bytes() for path in tmp_path.glob("weights.*")}

    dry, answer, zeros = run("--dry-run --shrink --budget 16GiB", 1 << 22)
    (program,) = answer["programs"]
    assert dry.status == 0 and program["original_bytes"] > 64 << 30 and answer["allocated_bytes"] <= 16 << 30
    assert zeros == [0, 0, 0] and "was about to replace or delete weights.index" in " ".join(dry.err.split())
    assert len(saved) == 2 and all(path.read_bytes() == content for path, content in saved.items())

    _, answer, found = run("--plan out/run-002/plan.json", 1024)
    assert found == pytest.approx(wanted, rel=1e-5) and answer["allocated_bytes"] < plain["allocated_bytes"] / 3
