"""Prints rlax's answers for the arrays in a file. It runs as a process of its own: rlax cannot follow TensorFlow."""

import json
import sys

import numpy as np
import rlax

x = dict(np.load(sys.argv[1]))
pair = rlax.SIGNED_HYPERBOLIC_PAIR
answers = {"double_q": [], "rescaled": {}, "vtrace": {}}
for t in range(len(x["r"])):
    arguments = (x[name][t] for name in ("q_tm1", "a", "r", "discount", "q_t", "selector"))
    answers["double_q"].append(rlax.double_q_learning(*arguments))
for n in (1, 3, 20):
    arguments = (x["q_tm1"], x["a"], x["q_t"], x["selector"].argmax(-1), x["r"], x["discount"])
    answers["rescaled"][n] = rlax.transformed_n_step_q_learning(*arguments, n, tx_pair=pair)
for lambda_ in (1.0, 0.9):
    result = rlax.vtrace_td_error_and_advantage(x["v"][:-1], x["v"][1:], x["r"], x["discount"], x["rho"], lambda_)
    answers["vtrace"][lambda_] = [result.errors, result.pg_advantage]
print(json.dumps(answers, default=lambda array: np.asarray(array).tolist()))
