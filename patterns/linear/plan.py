def launches(*a):
    raise NotImplementedError
