"""The recurrent layers' scan in plain torch, with the arguments of its CUDA kernel."""


def plain_scan(spans, inputs, corrects, states, out):
    q, k, v, decays, rates = inputs
    q, k = (each.repeat_interleave(v.shape[1] // k.shape[1], 1)[..., None] for each in (q, k))
    for first, count, source, target in spans.tolist():
        state = states[source].unflatten(1, (k.shape[2], -1))
        for row in range(first, first + count):
            state = state * decays[row, :, None, None]
            update = v[row] - (state * k[row]).sum(1) if corrects else v[row]
            state = state + k[row] * (update * rates[row, :, None])[:, None]
            out[row] = (state * q[row]).sum(1)
        states[target] = state.flatten(1)
