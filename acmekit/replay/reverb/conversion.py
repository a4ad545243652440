from acmekit.replay.reverb.loading import load_tensorflow


def message_signature() -> object:
    return load_tensorflow().TensorSpec((), "string")
