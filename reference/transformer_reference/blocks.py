"""How today's layers join their sub-layers. Each takes its parts as functions."""

from transformer_reference.layers import Map, States


def add_to_stream(x: States, branch: States, multiplier: float = 1.0) -> States:
    """x + multiplier · branch. Granite and MiniCPM have a multiplier other than 1."""
    return x + (branch if multiplier == 1 else multiplier * branch)


def pre_normed(norm: Map, sublayer: Map) -> Map:
    """Sublayer(Norm(x)), as in GPT-2 and Llama."""
    return lambda x: sublayer(norm(x))


def output_normed(sublayer: Map, norm: Map) -> Map:
    """Norm(Sublayer(x)), as in OLMo 2. The stream itself is not normalised."""
    return lambda x: norm(sublayer(x))


def sandwiched(before: Map, sublayer: Map, after: Map) -> Map:
    """Norm(Sublayer(Norm(x))), as in Gemma 2."""
    return output_normed(pre_normed(before, sublayer), after)


def serial_block(x: States, attend: Map, feed: Map) -> States:
    """The feed-forward network reads what attention has added."""
    x = add_to_stream(x, attend(x))
    return add_to_stream(x, feed(x))


def parallel_block(x: States, attend: Map, feed: Map) -> States:
    """x + Attention(x) + FeedForward(x), as in GPT-J and PaLM."""
    return add_to_stream(x, attend(x) + feed(x))
