"""Sentences that the remedies of several causes share."""

TF_FIRST = "{first}"
"""This field comes before each mention of tf.recompute_grad. It takes what the code needs before it may run twice."""
KERAS_2_LOOP = (
    "A recurrent layer of Keras 2 makes its own loop, so let hloscope.shrink edit it: that reads the weights once and "
    "recomputes each time step. On a CPU it takes TensorFlow 2.17 or newer."
)
KERAS_EXACT = "Unlike keras.remat, it leaves Dropout's masks and BatchNormalization's statistics as they are."
KERAS_SHRINK = "hloscope.shrink(model, x, y) chooses the layers by compiling, and gives the lines to keep."
TF_BARRIER = "tensorflow.compiler.tf2xla.python.xla.optimization_barrier"
JAX_CPU_BARRIERS = (
    "On CPU, JAX up to 0.10 drops barriers, also a checkpoint's, unless XLA_FLAGS has "
    "--xla_disable_hlo_passes=cse_barrier_expander."
)
