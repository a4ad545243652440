"""Prints rlax's answers for the arrays in a file. It runs as a process of its own: rlax cannot follow TensorFlow."""

import json
import sys

import numpy as np
import rlax

x = dict(np.load(sys.argv[1]))
pair = rlax.SIGNED_HYPERBOLIC_PAIR
answers = {"double_q": [], "rescaled": {}, "vtrace": {}, "categorical": [], "quantile": []}
for t in range(len(x["r"])):
    arguments = (x[name][t] for name in ("q_tm1", "a", "r", "discount", "q_t", "selector"))
    answers["double_q"].append(rlax.double_q_learning(*arguments))
    step = (x["a"][t], x["r"][t], x["discount"][t])
    z_tm1, z_t, selector = x["z_tm1"][t], x["z_t"][t], x["selector"][t]
    answers["categorical"].append(
        rlax.categorical_double_q_learning(x["atoms"], z_tm1, *step, x["atoms"], z_t, selector)
    )
    midpoints = (np.arange(z_t.shape[1], dtype=np.float32) + 0.5) / z_t.shape[1]
    as_quantiles = np.tile(selector, (z_t.shape[1], 1))
    answers["quantile"].append(rlax.quantile_q_learning(z_tm1.T, midpoints, *step, as_quantiles, z_t.T, 1.0))
for n in (1, 3, 20):
    arguments = (x["q_tm1"], x["a"], x["q_t"], x["selector"].argmax(-1), x["r"], x["discount"])
    answers["rescaled"][n] = rlax.transformed_n_step_q_learning(*arguments, n, tx_pair=pair)
for lambda_ in (1.0, 0.9):
    result = rlax.vtrace_td_error_and_advantage(x["v"][:-1], x["v"][1:], x["r"], x["discount"], x["rho"], lambda_)
    answers["vtrace"][lambda_] = [result.errors, result.pg_advantage]
answers["gae"] = rlax.truncated_generalized_advantage_estimation(x["r"], x["discount"], 0.8, x["v"])
answers["clipped"] = rlax.clipped_surrogate_pg_loss(x["rho"], x["r"], 0.2)
print(json.dumps(answers, default=lambda array: np.asarray(array).tolist()))
