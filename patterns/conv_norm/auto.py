from fusion_backend.pattern import CallSequence


def slower(sequence: CallSequence) -> str | None:
    return None
