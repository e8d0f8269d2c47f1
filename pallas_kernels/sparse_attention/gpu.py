def obstacle(*args: object) -> str | None:
    return "the kernel is being written"
