"""The slow reference for greedy decoding: one text at a time, one forward pass per token, and no early stop."""

import numpy as np


def decode_plainly(compute_log_probs, tokens, positions, get_group=lambda position: 0):
    """Return the decoded tokens, and the positions in the order of decoding.

    `compute_log_probs(tokens, remaining)` returns a distribution for each remaining position, with all of them hidden.
    Positions with a lower `get_group` come first: the position itself for a left-to-right model, or else its block.
    """
    tokens, remaining, order = np.array(tokens), list(positions), []
    # The decoder does not know the true tokens.
    tokens[remaining] = 0
    while remaining:
        log_probs = np.asarray(compute_log_probs(tokens, remaining))
        candidates = [
            index for index, position in enumerate(remaining) if get_group(position) == get_group(remaining[0])
        ]
        index = max(candidates, key=lambda index: log_probs[index].max())
        order.append(remaining.pop(index))
        tokens[order[-1]] = log_probs[index].argmax()
    return tokens, order
